import pytest

from tests.helpers import tool_of

DAY = "The day.\n        Format: YYYY-MM-DD"
STYLES = {
    "google": f"Book it.\n\nArgs:\n    day (str): {DAY}\n    seats: How many.\n\nReturns:\n    An id.",
    "no blank line": f"Book it.\nArgs:\n    day: {DAY}\n    seats: How many.",
    "not indented": f"Book it.\n\nARGS:\nday: {DAY}\nseats: How many.",
    "bullets": f"Book it.\n\nParameters:\n- day: {DAY}\n- `seats` - How many.",
    "numpy": f"Book it.\n\nParameters\n----------\nday : str\n    {DAY}\nseats : int\n    How many.",
    "sphinx": f"Book it.\n\n:param day: {DAY}\n:param int seats: How many.\n:returns: An id.",
    "chinese": f"Book it.\n参数：\n    day（str）：{DAY}\n    seats：How many.\n返回：\n    编号",
    "chinese numpy": f"Book it.\n\n参数\n----\nday：str\n    {DAY}\nseats：int\n    How many.",
    "chinese sphinx": f"Book it.\n\n:param day：{DAY}\n:param seats：How many.",
}


@pytest.mark.parametrize("docstring", STYLES.values(), ids=STYLES)
def test_every_style_reads_alike(docstring):
    def book(day: str, seats: int): ...

    book.__doc__ = docstring
    tool = tool_of(book)
    assert tool.description == "Book it."
    assert tool.parameters["properties"] == {
        "day": {"type": "string", "description": "The day. Format: YYYY-MM-DD"},
        "seats": {"type": "integer", "description": "How many."},
    }


def test_a_wrapped_line_that_starts_with_a_parameters_name_is_still_a_wrapped_line():
    def book(day: str, seats: int):
        """Book it.

        Args:
            seats: How many.
            day: The day. Mind the
                seats: they go fast.
        """

    assert tool_of(book).parameters["properties"]["seats"]["description"] == "How many."


def test_wrapped_chinese_gains_no_space_and_later_paragraphs_stay():
    def look():
        """查询客户的
        订单。

        Note: read only.
        """

    assert tool_of(look).description == "查询客户的订单。\n\nNote: read only."


def test_without_annotations_the_docstring_and_the_default_give_the_type():
    def find(word, limit=5, other=None):
        """Find.

        Args:
            word (str): What to find.
        """

    types = [schema.get("type") for schema in tool_of(find).parameters["properties"].values()]
    assert types == ["string", "number", None]
