"""Profiles, their pages, and dumps."""

import html.parser
import itertools
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper
from support import Net, each_gpu, small_cnn, small_transformer

import tilewright as tw

MARKUP = "</pre></title><script>document.write(1)</script><img src=x> &amp; é"
AWKWARD = MARKUP + "\"'\x1b[2J"


def cnn(batch=1):
    net = Net()
    proto = net.model(small_cnn(net, net.input([batch, 3, 64, 64])))
    for number, node in enumerate(proto.graph.node):
        node.name = f"layer{number}" if number else AWKWARD
    return net, proto


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids |= {value for name, value in attributes if name == "id"}
        self.links |= {value for name, value in attributes if name in ("href", "src")}

    def handle_data(self, data):
        self.text += data


def page_of(profile, folder):
    profile.save(folder / "page.html")
    page = Page((folder / "page.html").read_text())
    assert {link.removeprefix("#") for link in page.links} <= page.ids
    return page


def test_rows_name_their_layers_and_work(tmp_path):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input([64, 512]), net.random(512, 2048)))
    tw.compile(net.model(net.Softmax(hidden))).save(tmp_path / "net.tw")
    profile = tw.load(tmp_path / "net.tw").profile(seconds=0)
    product, softmax = profile.rows
    assert len(product.layers) == 2 and product.multiply_adds == 64 * 512 * 2048
    assert product.note.nbytes == 4 * (64 * 512 + 512 * 2048 + 64 * 2048)
    assert product.algorithm.split()[0] in ("contraction", "blocked")
    assert (softmax.algorithm, softmax.note.after) == ("rows", [0])
    assert product.seconds > 0 and profile.peak > 0 and "of peak" in str(profile)


def test_work_is_left_out_at_other_sizes():
    net, proto = cnn("n")
    model = tw.compile(proto)
    assert any(row.multiply_adds for row in model.profile(seconds=0).rows)
    assert not any(row.multiply_adds for row in model.profile(net.feed(n=3), 0).rows)


def test_blocks_that_live_together_do_not_overlap():
    net = Net()
    model = tw.compile(net.model(small_transformer(net, net.input(["n", "length"], "int64"))))
    blocks = [(k, *x) for k, note in enumerate(model.program.notes) for x in note.blocks]
    assert len(blocks) > 5
    for (first, start, size, last), other in itertools.combinations(blocks, 2):
        if other[0] <= last and first <= other[3]:
            assert start + size <= other[1] or other[1] + other[2] <= start


def test_a_model_without_notes_or_kernels_or_with_branches(tmp_path):
    model = tw.compile(cnn()[1])
    profile = tw.Model(replace(model.program, notes=())).profile(seconds=0)
    assert len(profile.rows) == len(model.program.manifest.steps)
    assert "Graph" in page_of(profile, tmp_path).ids
    net = Net()
    empty = tw.inspect(net.model(net.Neg(net.input([0]))), seconds=0)
    assert "Kernels" in page_of(empty, tmp_path).ids and str(empty)
    net, x = Net(), "x0"
    net.input([4])
    output = [onnx.ValueInfoProto(name="y")]
    branches = {
        f"{side}_branch": helper.make_graph([helper.make_node(op, [x], ["y"])], side, [], output)
        for side, op in [("then", "Exp"), ("else", "Neg")]
    }
    proto = net.model(net.Abs(net.If(net.input([], "bool"), **branches)))
    profile = tw.inspect(proto, {x: np.ones(4, "f"), "x1": np.array(True)}, 0)
    assert [row.seconds > 0 for row in profile.rows] == [True, False, True]
    assert "Assembly" in page_of(profile, tmp_path).text


def test_the_page_has_code_and_keeps_names_as_text(tmp_path):
    profile = tw.inspect(cnn()[1], seconds=0, target=["cpu", "aarch64"])
    page = page_of(profile, tmp_path)
    assert {"Kernels", "Graph", "Roofline", "Arena", "Code"} <= page.ids
    assert MARKUP in page.text and not page.tags & {"script", "img"}
    assert "Loops" in page.text and "stage0:" in page.text
    assert "\x1b" not in str(profile)


def test_tuning_and_compression_appear(tmp_path):
    net, proto = cnn()
    small = tw.compress(proto, [net.feed() for _ in range(3)], max_error=None)
    page = page_of(small.profile(seconds=0), tmp_path)
    assert "Compression" in page.ids and "int8" in page.text and "Tuning" not in page.ids
    tuned = tw.tune(proto, budget=3, database=tmp_path / "t.db", threads=1)
    assert f"In {tuned.report.trials} trials" in page_of(tuned.profile(seconds=0), tmp_path).text


@each_gpu
def test_a_gpus_kernels(gpu, tmp_path):
    profile = tw.inspect(cnn()[1], seconds=0, target=gpu)
    assert profile.peak is None and profile.seconds > 0
    assert "Assembly" in page_of(profile, tmp_path).text


def test_a_model_in_another_engine(tmp_path):
    profile = tw.inspect(cnn()[1], seconds=0, target="onnxruntime")
    assert profile.seconds > 0 and "Kernels" in page_of(profile, tmp_path).ids


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_commands_page_in_a_browser(tmp_path):
    onnx.save(cnn()[1], tmp_path / "net.onnx")
    command = [sys.executable, "-m", "tilewright", "inspect", "net.onnx", "-o", "page.html"]
    assert "algorithm" in subprocess.check_output(command, cwd=tmp_path, text=True)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    browser = ["chromium", *(f"--{x}" for x in flags.split()), f"--user-data-dir={tmp_path}/user"]
    browser += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout)
    assert MARKUP in page.text and "svg" in page.tags and not page.tags & {"script", "img"}


def test_the_dump_has_each_stage_and_its_time(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(tmp_path / "dump"))
    for _ in range(2):
        tw.compile(cnn()[1])
    folder, _ = (tmp_path / "dump").iterdir()
    names = [line.split()[-1] for line in (folder / "times.txt").read_text().splitlines()]
    texts = {name[5:]: (folder / f"{name}.txt").read_text() for name in names}
    assert texts["read"].startswith("graph(") and texts["read"] != texts["choose_layouts"]
    assert any(name.startswith("schedule_") and "for " in x for name, x in texts.items())
    assert "define " in texts["generate_and_link"]
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(folder / "times.txt"))
    with pytest.raises(tw.Error, match="TILEWRIGHT_DUMP: cannot write"):
        tw.compile(cnn()[1])
