"""HTML and CSV reports. Each report is a separate module, so that it imports only what it needs."""

from lightloom.report._spreadsheet import write_row as write_row
