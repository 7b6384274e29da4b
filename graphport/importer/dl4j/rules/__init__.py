"""What each layer, vertex and preprocessor computes, by family."""
