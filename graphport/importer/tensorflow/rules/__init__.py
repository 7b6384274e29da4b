"""Import rules, one module for each family of ops. Every module here is loaded; `registry.py` says how to write one."""
