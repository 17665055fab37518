"""Settings, tables, blobs and the job state machine."""
