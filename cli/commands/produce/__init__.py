"""`keelmq produce`: `input_reader` reads the input, and `lines` cuts it into messages.

`json_lines` decodes those that are JSON.
"""
