"""Users' files as text, tables, numbers and times: for spot histories and for traces."""
