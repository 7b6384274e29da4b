"""What ops compute, by family: Tensor in, Tensor out, and no file format's conventions."""
