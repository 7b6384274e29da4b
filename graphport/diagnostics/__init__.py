"""Says what is in a model, what is wrong with it, where two differ and where its time goes."""
