"""The networks that bare weights can be read into."""
