"""Data as people have it: tables, images and text. `reader.Reader` turns such files into a model's inputs."""
