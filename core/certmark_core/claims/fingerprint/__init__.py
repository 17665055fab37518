"""The statements about fingerprints: a commitment, a certificate, and a trace's evidence."""
