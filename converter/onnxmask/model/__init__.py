"""Loading and saving of models, their external data, and files of input and output arrays."""
