"""Running a step plan on the device, and drawing its tokens."""
