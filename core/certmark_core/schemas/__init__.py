"""What crosses a process boundary: uploads, jobs, results and errors."""
