"""Each module measures one thing and writes its section of the report. `__main__.py` lists them."""
