"""The one form that every model takes, and its interpreter."""
