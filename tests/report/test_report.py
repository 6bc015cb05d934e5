import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from torch.utils.checkpoint import checkpoint

import fuserope
from fuserope.ir.remarks import Hoisted, Location
from fuserope.report.text import Group

from support.stacks import Stack, inputs, rolled_rope, rope

SAVED = Path(__file__).parent / "saved_1"


def explain(model, *args):
    """test_glue_report.py has the other regions."""
    options = {"fuserope.glue": False}
    return fuserope.explain(model, options=options)(*(args or inputs()))


@pytest.fixture
def report():
    return explain(Stack(rope, rope, rolled_rope))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def pictures(report):
    return [
        ElementTree.fromstring(x) for x in re.findall("(?s)<svg.*?</svg>", report._repr_html_())
    ]


def test_sixty_layers_fit_one_screen():
    text = str(explain(Stack(*[rope] * 57, *[rolled_rope] * 3)))
    assert text.startswith("fuserope: 57 fused, 3 missed, 0 hoisted in 1 graph\n")
    for part in ("fused ×57", "layers.{0-56}", "missed ×3: not_a_rotation", "layers.{57-59}"):
        assert part in text
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([""], ""),
        (["a.3.b", "a.3.b"], "a.3.b"),
        (["a.0.norm1", "a.1.norm1", "a.3.norm1", "b"], "a.{0-1,3}.norm1, b"),
        ([f"a.{n}" for n in range(0, 60, 2)], "a.{0,2,…,58}"),
        (["0.x.1", "1.x.1"], "{0-1}.x.1"),
        (list("abcde"), "a, b, c and 2 more"),
    ],
)
def test_module_paths_are_merged(paths, expected):
    records = tuple(Hoisted(Location("f.py", 1), path, "cos", 1) for path in paths)
    assert Group(records).modules == expected


def test_hoisted_copies_are_added_up():
    report = fuserope.Report()
    report.hoisted += [Hoisted(Location("f.py", 7, "a.cos()"), "", "cos", n) for n in (26, 4)]
    for text in (str(report), Page(report._repr_html_()).text):
        assert "hoisted ×2" in text and "f.py:7" in text and "30 copies" in text


def test_diff_shows_only_what_changed(report):
    removed = re.findall(r"(?m)^-    (\w+)", report.diff())
    added = re.findall(r"(?m)^\+    (\w+)", report.diff())
    for record in report.fused:
        assert set(record.nodes) <= set(removed) and record.call in added
    assert report.missed[0].node not in removed


def test_to_dict_is_plain_data(report):
    data = report.to_dict()
    assert data == json.loads(json.dumps(data))
    assert data["version"] == 1
    (miss,) = data["missed"]
    assert type(miss["reason"]) is str and miss["reason"] == "not_a_rotation"
    assert miss["location"]["line"] == report.missed[0].location.line
    assert data["fused"][1]["kernel_source"] == report.fused[1].kernel_source
    assert data["graphs"][miss["graph"]]["after"] == report.graphs[0].after


def test_save_writes_graphs_kernels_json_and_a_page(report, tmp_path):
    folder, record = tmp_path / "new" / "folder", report.fused[0]
    assert report.save(str(folder)) == folder / "index.html"
    files = {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}
    assert json.loads(files.pop("report.json")) == report.to_dict()
    assert report._repr_html_() in files.pop("index.html")
    assert files.pop("graph_0_before.txt").endswith(report.graphs[0].before)
    assert files.pop("graph_0_after.txt").endswith(report.graphs[0].after)
    assert files.pop(f"kernel_{record.op}.py").endswith(record.kernel_source)
    assert not files


def test_save_replaces_an_earlier_report_and_keeps_other_files(report, tmp_path):
    (tmp_path / "kernel_mine.py").write_text("mine")
    report.save(tmp_path)
    fuserope.Report().save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "index.html",
        "report.json",
        "kernel_mine.py",
    }
    assert "No graph reached" in (tmp_path / "index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["index.html", "report.json", "graph_0_after.txt"])
def test_save_overwrites_no_one_elses_file(report, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        report.save(tmp_path)
    with pytest.raises(NotADirectoryError, match=name):
        report.save(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_page_shows_each_distinct_region_once_and_fetches_nothing(report):
    page, record = Page(report._repr_html_()), report.fused[0]
    for part in (record.location.code, record.plan, record.kernel_source, report.missed[0].advice):
        assert page.text.count(part) == 1
    assert not {"src", "href"} & page.attributes and "script" not in page.tags
    assert "url(" not in page.text and "@import" not in page.text
    before, after = pictures(report)
    assert len(before.findall("g[@class='fr-op']")) == len(record.nodes)
    assert len(after.findall("g[@class='fr-call']")) == 1


def test_regions_with_different_kernels_get_a_picture_each():
    def backwards(x, cos, sin):
        return rope(x, cos.flip(-1), sin)

    report = explain(Stack(rope, backwards, rope))
    assert "fused ×3" in str(report)
    assert len({record.op for record in report.fused}) == 2 and len(pictures(report)) == 4


def test_no_two_boxes_overlap(report):
    for picture in pictures(report):
        boxes = sorted(
            [float(box.get(name)) for name in ("y", "x", "width")] for box in picture.iter("rect")
        )
        assert len(boxes) > 3
        for (y, x, width), (next_y, next_x, _) in pairwise(boxes):
            assert y != next_y or x + width < next_x


def test_a_region_in_a_nested_graph_is_drawn():
    x, cos, sin = inputs()
    report = explain(lambda *a: checkpoint(rope, *a, use_reentrant=False), x, cos, sin)
    assert report.graphs[0].after.count("def ") == 2
    before, _ = pictures(report)
    assert len(before.findall("g[@class='fr-op']")) == len(report.fused[0].nodes)


def test_names_and_source_text_are_escaped():
    markup = "<em id='a'>&amp;</em>"
    source = f"def f(x, cos, sin): return x * cos + x.flip(-1) * sin  # {markup}"
    scope = {}
    exec(compile(source, "<em>", "exec"), scope)
    model = Stack(rolled_rope)
    model.layers.add_module(markup, Stack(scope["f"]))
    report = explain(model)
    (record,), (miss,) = report.fused, report.missed
    assert record.location.file == "<em>"
    place = Location(markup, 1, markup)
    report.missed[0] = replace(miss, location=place, module=markup, detail=markup, advice=markup)
    report.fused[0] = replace(
        record, layout=markup, formula=markup, plan=markup, kernel_source=markup
    )
    report.graphs[0] = replace(report.graphs[0], remarks=(report.fused[0],))
    page = Page(report._repr_html_())
    assert "em" not in page.tags
    assert page.text.count(markup) >= 9


def test_save_keeps_a_renamed_copy_of_its_own_files(report, tmp_path):
    report.save(tmp_path)
    copies = {
        "kernel_tuned.py": f"kernel_{report.fused[0].op}.py",
        "graph_7_after.txt": "graph_0_after.txt",
    }
    for copy, original in copies.items():
        (tmp_path / copy).write_bytes((tmp_path / original).read_bytes())
    fuserope.Report().save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"index.html", "report.json", *copies}


def test_a_reader_of_format_1_finds_every_field(report):
    old, new = json.loads((SAVED / "report.json").read_bytes()), report.to_dict()
    assert old["version"] == new["version"] and old.keys() <= new.keys()
    for part in ("fused", "graphs"):
        types = {(name, type(value)) for name, value in new[part][0].items()}
        assert {(name, type(value)) for name, value in old[part][0].items()} <= types


def test_save_replaces_a_folder_of_format_1(report, tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    assert len(list(tmp_path.iterdir())) == 5
    fuserope.Report().save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"index.html", "report.json"}


@pytest.mark.parametrize("text", ["", '{"graphs": [', "[]", '{"graphs": [], "fused": [3]}'])
def test_save_removes_nothing_if_the_earlier_list_is_damaged(text, report, tmp_path):
    report.save(tmp_path)
    (tmp_path / "report.json").write_text(text)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match=r"report\.json"):
        fuserope.Report().save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
