"""From a file's name to a model that is ready to run. `plan` decides the formats, devices and memory before
any weight is read, and `plain` gives a model as plain NumPy arrays, for the tutorial."""
