import gzip

import pytest

from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError
from airflow_batch.settings import MB
from tests.support.files import cut_small, read, record_limit, records
from tests.support.http_server import HttpServer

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
    {"b": ["1", "2"], "tags": {"tag": [None]}, "#text": "a 12c"},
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


@pytest.mark.parametrize("block", [5, 10_000])
@pytest.mark.parametrize(
    ("content", "pointer"),
    [
        ("<a/>", "/a/product"),
        ('<a><title lang="en">None today</title><count>0</count></a>', "/a/product"),
        ("<a><FileHeader><sent>today</sent></FileHeader></a>", "/a/product"),
        (
            '<rss xmlns:atom="urn:a" xmlns:itunes="urn:i"><channel><atom:link href="h"/><category>a</category>'
            "<category>b</category><itunes:owner><itunes:name>n</itunes:name></itunes:owner></channel></rss>",
            "/rss/channel/item",
        ),
        (
            '<feed xmlns="http://www.w3.org/2005/Atom"><link href="a"/><link href="b"/><author><name>n</name></author>'
            '<title type="xhtml"><div>t</div></title><subtitle type="text"/></feed>',
            "/feed/entry",
        ),
        ('<r:RDF xmlns:r="urn:r"><channel><items><r:Seq/></items></channel></r:RDF>', "/RDF/item"),
    ],
)
def test_a_feed_may_be_empty(tmp_path, content, pointer, block):
    with cut_small(block, MB):
        assert records(tmp_path / "a.xml", content, pointer=pointer) == []


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("Take <b>two</b> spoons<br/>daily", "Take two spoons daily"),
        ("H<sub>2</sub>O is <i>un<b>like</b></i>ly", "H2O is unlikely"),
        ("<b>Very</b> <i>good</i>!", "Very good!"),
        ("Parts:<ul><li>saw</li><li>blade</li></ul>", "Parts: saw blade"),
        ("See (<ref>1</ref>) and <ref>2</ref>.", "See (1) and 2."),
    ],
)
def test_text_around_children_reads_as_it_would_on_a_page(tmp_path, markup, text):
    assert records(tmp_path / "a.xml", f"<a>{markup}</a>", pointer="/a")[0]["#text"] == text


def test_nil_is_null_under_any_prefix(tmp_path):
    content = """<a xmlns:i="http://www.w3.org/2001/XMLSchema-instance" xmlns:g="urn:g">
        <b i:nil="true"/><c i:type="date" i:nil="1"></c><d i:nil="false">1</d><e unit="kg" i:nil="true"/>
        <f nil="true"/><g:tag i:nil="true"/></a>"""
    assert records(tmp_path / "a.xml", content, pointer="/a", lists=["tag"]) == [
        {"b": None, "c": None, "d": "1", "e": {"@unit": "kg"}, "f": {"@nil": "true"}, "g:tag": [None]}
    ]


@pytest.mark.parametrize("declared", ["utf-16", "iso-8859-1", "no-such-encoding"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_encoding_overrules_the_declaration(tmp_path, declared, encoding):
    content = f'<?xml version="1.0" encoding="{declared}"?><a>Zoë</a>'.encode(encoding)
    assert records(tmp_path / "a.xml", content, pointer="/a", encoding=encoding.removesuffix("-sig")) == ["Zoë"]


def test_no_dtd_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.dtd").write_text("This would be a syntax error.")
    with HttpServer() as server:
        for dtd in ('SYSTEM "a.dtd"', f'SYSTEM "file://{tmp_path}/a.dtd"', f'PUBLIC "-//A//EN" "{server.url}/a.dtd"'):
            assert records(tmp_path / "a.xml", f"<!DOCTYPE a {dtd}><a><b>1</b></a>", pointer="/a/b") == ["1"]
        assert server.seen == []


@pytest.mark.parametrize(
    ("content", "pointer", "message"),
    [
        ("<a><b/></a>", None, "needs a pointer.*/a/item"),
        ("<a><b/></a>", "/b", "nothing at the pointer /b.*/a/b"),
        ("<a><product/></a>", "/a/prodcut", "Did you mean 'product'"),
        ("<a><row/><row/></a>", "/a/item", "Known: row"),
        ("<a><row><id>1</id></row></a>", "/a/item", "Known: row"),
        ('<a><row id="1"/></a>', "/a/item", "Known: row"),
        ("<feed><product><id>1</id></product></feed>", "/feed/entry", "Known: product"),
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
        for nodes in ("<d>1</d>" * 30_000, '<d a="1" b="2"/>' * 12_000):
            assert records(tmp_path / "a.xml", f"<a><c>{nodes}</c><b>1</b></a>", pointer="/a/b") == ["1"]
            with pytest.raises(LimitError, match="more than 16,384 elements and attributes"):
                read(tmp_path / "a.xml", pointer="/a/c")
    with pytest.raises(LimitError, match="nested"):
        read(tmp_path / "a.xml", "<a>" * 150 + "</a>" * 150, pointer="/a")
