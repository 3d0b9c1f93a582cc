"""Speed, memory and quality measurements. README.md gives the method."""
