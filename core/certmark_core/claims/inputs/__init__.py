"""The claim that answers survive every small change to the inputs."""
