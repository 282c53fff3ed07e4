"""Messages in, replies out. A `request` makes its prompt with the `template`, fitted into the context by
`conversation`. `reply` parts what the model writes into `thinking`, text and the calls of `tools`."""
