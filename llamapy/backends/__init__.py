"""Back ends run a recorded graph, and know nothing of LLaMA or of files. `reference` defines each operation
in NumPy, `cpu` and `cuda` have the fast kernels, and `executor` runs a graph on one device or several."""
