"""The run folder and the shape of what it stores."""
