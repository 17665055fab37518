"""The claim that a watermark survives every small change to the weights."""
