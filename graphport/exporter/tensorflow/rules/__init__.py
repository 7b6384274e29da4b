"""From standard ops to TensorFlow's, by family. Each op arrives in its plain form."""
