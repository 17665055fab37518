"""The two papers' studies, rerun through the public client."""
