import gzip

import pytest

from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError
from airflow_batch.settings import MB
from tests.support.files import cut_small, read, record_limit, records

FEED = """
<?xml version="1.0" encoding="{encoding}"?>
<!DOCTYPE feed SYSTEM "feed.dtd">
<feed xmlns="urn:feed" xmlns:g="urn:g">
  <title><product>Not a record</product></title>
  <shelf>
    <product id="007" g:new="yes" xml:lang="de">
      <name> S&#228;ge &amp; <!-- no --><![CDATA[<Käse>]]></name>
      <g:id>1</g:id><price unit="EUR">4.50</price><note/><tag>a</tag>
    </product>
    <other/>
  </shelf>
  <shelf><product>Plain</product><product>a <b>1</b><b>2</b>c<tags><tag/></tags></product></shelf>
</feed>
"""
EXPECTED = [
    {
        "@id": "007",
        "@g:new": "yes",
        "@xml:lang": "de",
        "name": "Säge & <Käse>",
        "g:id": "1",
        "price": {"@unit": "EUR", "#text": "4.50"},
        "note": None,
        "tag": ["a"],
    },
    "Plain",
    {"b": ["1", "2"], "tags": {"tag": [None]}, "#text": "a c"},
]


@pytest.mark.parametrize("block", [1, 7, 100, 10_000])
@pytest.mark.parametrize("encoding", ["utf-8", "iso-8859-1"])
def test_each_element_at_the_pointer_is_a_record(tmp_path, block, encoding):
    content = gzip.compress(FEED.format(encoding=encoding).encode(encoding))
    with cut_small(block, MB):
        assert records(tmp_path / "a.xml.gz", content, pointer="/feed/shelf/product", lists=["tag"]) == EXPECTED


@pytest.mark.parametrize("config", [{}, {"encoding": "utf-16"}])
def test_the_root_may_be_the_record(tmp_path, config):
    content = '<?xml version="1.0" encoding="utf-16"?><a><b>é</b></a>'.encode("utf-16")
    assert records(tmp_path / "a.xml", content, pointer="/a", **config) == [{"b": "é"}]


@pytest.mark.parametrize("content", ["<a/>", "<a><title>None today</title></a>"])
def test_a_feed_may_be_empty(tmp_path, content):
    assert records(tmp_path / "a.xml", content, pointer="/a/product") == []


@pytest.mark.parametrize(
    ("content", "pointer", "message"),
    [
        ("<a><b/></a>", None, "needs a pointer.*/a/item"),
        ("<a><b/></a>", "/b", "nothing at the pointer /b.*/a/b"),
        ("<a><product/></a>", "/a/prodcut", "Did you mean 'product'"),
        ("<a><row/><row/></a>", "/a/item", "Known: row"),
        ("<a><c><b/></c></a>", "/a/b", r"Did you mean /a/c/b\?"),
        ("", "/a/b", "is empty"),
        ("<a><b>1</b><b>", "/a/b", "cut off"),
        ("<a>\n<b>A & B</b></a>", "/a/b", "not well-formed.*line 2"),
        ("<a><b>&nbsp;</b></a>", "/a/b", "line 1: .*nbsp"),
        ('<!DOCTYPE a [<!ENTITY e "x">]><a><b>&e;</b></a>', "/a/b", "entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "a.xml">]><a b="&e;"/>', "/a/b", "entit"),
        ('<!DOCTYPE a SYSTEM "a.dtd"><a><b>&e;</b></a>', "/a/b", "entities"),
        ('<!DOCTYPE a SYSTEM "a.dtd"><a><b c="&e;"/></a>', "/a/b", "entities"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, pointer, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path / "a.xml", content, pointer=pointer)


def test_a_record_is_limited_but_what_lies_between_records_is_not(tmp_path):
    content = "<a><c>" + f"<d>{'x' * 1000}</d>" * 1500 + "</c><b>1</b></a>"
    with record_limit(1):
        assert records(tmp_path / "a.xml", content, pointer="/a/b") == ["1"]
        with pytest.raises(LimitError, match="larger than 1 MB"):
            read(tmp_path / "a.xml", pointer="/a/c")
    with pytest.raises(LimitError, match="nested"):
        read(tmp_path / "a.xml", "<a>" * 150 + "</a>" * 150, pointer="/a")
