"""The commitment to a wave in a model's scores, and the evidence that a suspect learnt it."""
