"""Reads the tables of a page that we wrote."""

import html
import re


def rows_under(page, title):
    """The cells' text in each row of the first table after that heading."""
    table = page.split(f"<h3>{html.escape(title)}</h3>")[1].split("</table>")[0]
    rows = (re.findall("<td[^>]*>(.*?)</td>", row) for row in table.split("<tr>"))
    return [[html.unescape(re.sub("<[^>]+>", "", cell)) for cell in row] for row in rows if row]
