"""The steps of recurrent layers, forward and backward. The weights are packed once, and threads share the samples."""
