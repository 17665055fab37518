"""What people read: reports, comparisons and the console."""
