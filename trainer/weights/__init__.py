"""Loading a component's weights: their names in files, their layout in memory, and quantization."""
