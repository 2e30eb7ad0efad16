"""Documents as rows: what the model is sent of each format, and what becomes of one that cannot be read."""

import io
import json
import os
import random
import shutil
import signal
import zipfile
from contextlib import closing
from email.message import EmailMessage
from pathlib import Path

import polars as pl
import pypdfium2
import pytest
import xlsxwriter
from PIL import Image, ImageDraw

import nightmill
from nightmill import UsageError, read_rows
from nightmill.tables.documents.worker import Reading, Worker

RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def archive(parts):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in parts.items():
            file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return saved.getvalue()


def relation(kind, target):
    return (
        '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
        f'<Relationship Id="r" Type="{RELATIONS}/{kind}" Target="{target}"/></Relationships>'
    )


def docx(text, header="", styles=""):
    names = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    paragraph = "<w:p><w:r><w:t>{}</w:t></w:r></w:p>".format
    return archive(
        {
            "_rels/.rels": relation("officeDocument", "word/document.xml"),
            "word/document.xml": f"<w:document {names}><w:body>{paragraph(text)}</w:body></w:document>",
            "word/header1.xml": f"<w:hdr {names}>{paragraph(header)}</w:hdr>",
            "word/styles.xml": f"<w:styles {names}>{styles}</w:styles>",
        }
    )


def pptx(text):
    names = (
        f'xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main" xmlns:r="{RELATIONS}" '
        'xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"'
    )
    shape = f"<p:sp><p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"
    slides = '<p:sldIdLst><p:sldId id="256" r:id="r"/></p:sldIdLst>'
    return archive(
        {
            "_rels/.rels": relation("officeDocument", "ppt/presentation.xml"),
            "ppt/presentation.xml": f"<p:presentation {names}>{slides}</p:presentation>",
            "ppt/_rels/presentation.xml.rels": relation("slide", "slides/slide1.xml"),
            "ppt/slides/slide1.xml": f"<p:sld {names}><p:cSld><p:spTree>{shape}</p:spTree></p:cSld></p:sld>",
        }
    )


def workbook(cells, merged=()):
    with xlsxwriter.Workbook(saved := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for place in merged:
            sheet.merge_range(place, "")
        for place, value in cells.items():
            sheet.write(place, value)
    return saved.getvalue()


def typed(*lines, fields=()):
    drawing = "BT /F 9 Tf 12 TL 9 80 Td " + " T* ".join(f"({line}) Tj" for line in lines) + " ET"
    widgets = " ".join(f"{5 + number} 0 R" for number in range(len(fields)))
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{widgets}]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 99]{font}/Contents 4 0 R/Annots[{widgets}]>>",
        f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        *(f"<</Type/Annot/Subtype/Widget{field}>>" for field in fields),
    ]
    body = "".join(f"{number} 0 obj{one} endobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def cover_and(*images):
    document = pypdfium2.PdfDocument(typed("Cover"))
    for image in images:
        image.save(saved := io.BytesIO(), "PDF")
        document.import_pages(pypdfium2.PdfDocument(saved.getvalue()))
    document.save(saved := io.BytesIO())
    document.close()
    return saved.getvalue()


def paper(lines):
    page = Image.new("L", (300, 400), 235)
    ImageDraw.Draw(page).multiline_text((20, 20), "The tenant shall pay the rent.\n" * lines, fill=20)
    return page


def photograph():
    return Image.frombytes("RGB", (30, 40), random.Random(0).randbytes(3600)).resize((300, 400))


def mail():
    message = EmailMessage()
    message["From"], message["Subject"], message["X-Spam"] = "ann@example.com", "Café", "no"
    message.set_content("Open this in a browser.")
    message.add_alternative("<style>p {}</style><p>See you at nine.</p>", subtype="html", cte="base64")
    message.add_attachment(bytes(9000), "image", "png", filename="map.png")
    return message.as_bytes()


def ask(server, source, **flags):
    return nightmill.run("{text}", source, **server.options, **flags)


def prompts(server):
    return sorted(body["messages"][-1]["content"] for body in server.requests)


PAGE = (
    '<meta charset="iso-8859-1"><script>track()</script><style>p {}</style><form><p>Café</p></form>'
    '<p hidden>Unseen</p><img src="data:image/png;base64,AAAA">'
).encode("cp1252")


def test_each_format_gives_what_a_person_sees():
    fields = [
        "/FT/Tx/T(f1)/V(Okafor)/Rect[60 77 200 90]",
        "/FT/Btn/T(Insured)/V/Yes/AS/Yes/AP<</N<</Yes 4 0 R>>>>/Rect[250 10 260 20]",
        "/FT/Tx/T(Unfilled)/Rect[60 10 200 20]",
    ]
    files = {
        "a.docx": (docx("Dear Ann", "Draft"), "Dear Ann\n\nPage header: Draft"),
        "b.pptx": (pptx("Our plan"), "Our plan"),
        "c.html": (PAGE, "Café"),
        "d.eml": (
            mail(),
            "From: ann@example.com\nSubject: Café\n\nSee you at nine.\n\n[Attachment: map.png]",
        ),
        "e.xlsx": (workbook({"A1": "item", "A2": "rent"}), "| item |\n| --- |\n| rent |"),
        "f.csv": ("a,b\n1,2", "a,b\n1,2"),
        "form.pdf": (typed("Name:", fields=fields), 'Name:\nf1 (beside "Name"): Okafor\nInsured: [x] Yes'),
        "hyphen.pdf": (typed("a well-", "known fact"), "a well-\nknown fact"),
        "pictures.pdf": (cover_and(photograph(), paper(0)), "Cover"),
    }
    save({f"docs/{name}": content for name, (content, _) in files.items()})
    found = {row["path"]: row["text"] for row in read_rows("docs", ["text"])}
    assert found == {name: text for name, (_, text) in files.items()}


def text_of(name, content):
    save({f"docs/{name}": content})
    [row] = read_rows("docs", ["text"])
    return row["text"]


def test_a_page_shows_what_its_form_holds():
    page = """<p>Name <input value="A &amp; B"><input type=hidden value=no><input type=PASSWORD value=no>
        <p><input type=checkbox checked>Insured <input type=radio>Retired
        <p>Colour <select><option>Red<option selected>Blue</select>
        <p>Size <select><optgroup label=All><option>S</option><option>M</option></optgroup></select>
        <select hidden><option selected>no</select><ul><li><input type=checkbox checked> Done</ul>"""
    shown = "Name [A & B] [x] Insured [ ] Retired Colour [Blue] Size [S] - [x] Done"
    assert text_of("a.html", page).split() == shown.split()


def test_hidden_text_of_word_is_left_out():
    run = "</w:t></w:r><w:r><w:rPr>{}</w:rPr><w:t>{}".format
    hidden, styled = "<w:vanish/>", '<w:rStyle w:val="Note"/>'
    text = "A" + run(hidden, "no") + run(styled, "no") + run(styled + '<w:vanish w:val="0"/>', "B")
    styles = f'<w:style w:type="character" w:styleId="Note"><w:rPr>{hidden}</w:rPr></w:style>'
    assert text_of("a.docx", docx(text, "C" + run(styled, "no"), styles)) == "AB\n\nPage header: C"


@pytest.mark.parametrize("title", [{}, {"A1": "Staff"}])
def test_a_workbook_that_is_a_document_repeats_its_merged_cells(title):
    cells = {"A2": "team", "B2": "name", "A3": "R | D", "B3": "a", "B4": "b", "B5": "c"} | title
    text = text_of("a.xlsx", workbook(cells, merged=["A3:A4", *(["A1:B1"] if title else [])]))
    assert text.endswith("| R \\| D | a |\n| R \\| D | b |\n|  | c |")
    assert text.count("Staff") == len(title)


def test_a_file_that_cannot_be_read_fails_its_own_row(server):
    files = {
        "cut.docx": (docx("Dear Ann")[:200], "cannot be read"),
        "cut.pdf": ("%PDF-1.4 cut", "The PDF cannot be read"),
        "empty.docx": (docx(""), "has no text"),
        "huge.docx": (docx(" " * 70_000_000), "expands to 66 MiB"),
        "latin.txt": (b"caf\xe9", "--encoding"),
        "photo.png": ("", 'attach = ["path"]'),
        "photographed.pdf": (cover_and(photograph(), photograph()), "scanned pages (2, 3)"),
        "scan.pdf": (cover_and(paper(0), paper(20)), "scanned pages (3)"),
    }
    save({f"docs/{name}": content for name, (content, _) in files.items()} | {"docs/z.docx": docx("Fine")})
    table = ask(server, "docs", out="out")
    assert table["status"].to_list() == ["failed"] * len(files) + ["ok"]
    for (_, cause), error in zip(files.values(), table["error"], strict=False):
        assert cause in error
    assert prompts(server) == ["Fine"]
    assert ask(server, "docs/scan.pdf")["status"].to_list() == ["failed"]
    attached = nightmill.run("Read it.", "docs/scan.pdf", settings={"attach": ["path"]}, **server.options)
    assert attached["status"].to_list() == ["ok"]
    with pytest.warns(UserWarning, match="Row 1 has no text.*--encoding"):
        assert list(read_rows("docs/lat*", ["text"])) == [{"path": "latin.txt", "text": None}]


def test_the_converter_starts_again_after_a_file_has_ended_it():
    save({"a.docx": docx("Fine")})
    with Path("swells.eml").open("wb") as file:
        file.truncate(2**31)
    worker = Worker()

    def read(name):
        worker.begin(Path(name), None, verbatim=False)
        return worker.finish()

    assert "within 1 GiB" in read("swells.eml").fault
    worker._process.send_signal(signal.SIGSTOP)  # so that it takes the request and never answers
    worker.begin(Path("a.docx"), None, verbatim=False)
    worker._process.send_signal(signal.SIGPROF)  # as its limit of time does
    worker._process.send_signal(signal.SIGCONT)
    assert "damaged" in worker.finish().fault
    assert read("a.docx").text == "Fine"
    worker.close()


def test_a_converter_that_the_system_kills_fails_no_sound_file():
    save({"a.docx": docx("Fine")})
    with closing(Worker()) as worker:
        worker.begin(Path("a.docx"), None, verbatim=False)
        worker._process.kill()
        assert worker.finish().text == "Fine"
        worker._process.kill()
        worker._process.wait()
        worker.begin(Path("a.docx"), None, verbatim=False)
        assert worker.finish().text == "Fine"


def test_a_conversion_ends_when_the_run_is_gone():
    os.mkfifo("endless.eml")
    with closing(Worker()) as worker:
        worker.begin(Path("endless.eml"), None, verbatim=False)
        with Path("endless.eml").open("wb"):  # which waits until the converter reads it
            worker._process.stdin.close()
            assert worker._process.wait(60) == 0


def test_documents_that_are_converted_side_by_side_keep_their_own_texts(monkeypatch):
    monkeypatch.setattr("nightmill.models.hardware.usable_cores", lambda: 3)
    chance = random.Random(0)
    names = [f"{number:02}.{chance.choice(['docx', 'txt', 'pdf'])}" for number in range(50)]
    save({f"docs/{name}": docx(name) if name.endswith("docx") else name for name in names})
    with pytest.warns(UserWarning, match="The PDF cannot be read"):
        texts = [row["text"] for row in read_rows("docs", ["text"])]
    assert texts == [None if name.endswith("pdf") else name for name in names]


@pytest.mark.parametrize("name", ["long.md", "long.txt", "budget.docx"])
def test_one_document_is_an_input(name):
    text = 'Well, he said.\n\n"Rent," and, more'
    save({name: docx("Rent") if name.endswith("docx") else text})
    assert list(read_rows(name, ["text"])) == [{"path": name, "text": "Rent" if "docx" in name else text}]


def test_a_table_stays_a_table():
    book = workbook({"A1": "review", "A2": "good"})
    save({"lines.txt": "text\na\nb", "books/a.xlsx": book})
    assert len(list(read_rows("lines.txt", ["text"]))) == 2
    assert list(read_rows("books", ["review"])) == [{"review": "good"}]
    assert [row["path"] for row in read_rows("books", ["text"])] == ["a.xlsx"]
    with pytest.raises(UsageError, match="Missing column 'text'"):
        list(read_rows("books/a.xlsx", ["text"]))
    save({"books/cover.png": ""})
    with pytest.raises(UsageError, match="both tables"):
        list(read_rows("books", ["text"]))


@pytest.mark.parametrize("flags", [{"out": "out"}, {}])
def test_a_new_converter_buys_only_new_files(server, monkeypatch, flags):
    save({"docs/a.docx": docx("Old")})
    ask(server, "docs", **flags)
    monkeypatch.setattr(Worker, "begin", lambda worker, path, *_, **__: setattr(worker, "path", path))
    monkeypatch.setattr(Worker, "finish", lambda worker: Reading(f"new {worker.path.stem}"))
    ask(server, "docs", **flags)
    save({"docs/b.docx": docx("Added")})
    assert ask(server, "docs", **flags)["text"].to_list() == ["Old", "new b"]
    assert prompts(server) == ["Old", "new b"]
    assert ask(server, "docs", overwrite=True, **flags)["text"].to_list() == ["new a", "new b"]


def test_a_run_of_release_0_2_goes_on_with_the_text_that_it_had(server, monkeypatch):
    markup = "<p>Hello</p>"
    save({"docs/a.html": markup})
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "finish", lambda _: Reading(markup))
        ask(server, "docs", out="out")
    manifest = Path("out/.nightmill/input/input.json")
    fields = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({name: fields[name] for name in fields if "verbatim" not in name}))
    shutil.rmtree(manifest.parent / "converted")
    ask(server, "docs", out="out")
    save({"docs/b.html": "<p>Added</p>"})
    for _ in range(2):
        assert ask(server, "docs", out="out")["text"].to_list() == [markup, "Added"]
    assert prompts(server) == [markup, "Added"]


def test_a_merged_cell_is_in_each_of_its_rows():
    cells = {
        "B2": "Title",
        "B4": "team",
        "C4": "name",
        "B5": "Sales",
        "C5": "a",
        "C6": "b",
        "C8": "c",
        "C9": "d",
    }
    save({"a.xlsx": workbook(cells, merged=["B2:C2", "B5:B8"])})
    rows = [(row["team"], row["name"]) for row in read_rows("a.xlsx", ["team", "name"])]
    assert rows == [("Sales", "a"), ("Sales", "b"), ("Sales", "c"), ("", "d")]


def test_a_workbook_that_expands_too_far_is_refused():
    save({"a.xlsx": archive({"xl/sharedStrings.xml": bytes(70_000_000)})})
    with pytest.raises(UsageError, match="expands to 66 MiB"):
        list(read_rows("a.xlsx"))


def test_hugging_face_image_folders():
    save(
        {"set/train/metadata.jsonl": '{"file_name": "a.png"}', "set/test/metadata.csv": "file_name\nb/a.png"}
    )
    save(
        {"set/train/a.png": "", "set/test/b/a.png": "", "pets/train/cat/1.png": "", "pets/val/dog/1.png": ""}
    )
    expected = [("test/b/a.png", "test"), ("train/a.png", "train")]
    for name in ("file_name", "image"):
        assert [(row[name], row["split"]) for row in read_rows("set", [name])] == expected
    assert list(read_rows("set/train", ["file_name"])) == [{"file_name": "a.png"}]
    assert [(row["image"], row["split"], row["label"]) for row in read_rows("pets", ["image"])] == [
        ("train/cat/1.png", "train", "cat"),
        ("val/dog/1.png", "validation", "dog"),
    ]


def test_the_splits_of_a_data_set_are_told_apart():
    import datasets

    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("extra", "train")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    Path("hub/data").mkdir(parents=True)
    for name in parts:
        pl.DataFrame({"text": [name]}).write_parquet(f"hub/data/{name}-00000-of-00001.parquet")
    for source in ("saved", "hub"):
        assert list(read_rows(source, ["text"])) == [{"text": name, "split": name} for name in parts]
    assert list(read_rows("saved/train")) == [{"text": "train"}]
