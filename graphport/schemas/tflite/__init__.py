"""The TFLite file format: its `tables`, its builtin `operators`, their `options` and the tensors' `dtypes`."""
