import pandas as pd
import pytest

from bbda import InputError
from bbda.files.class_files import (
    read_class_descriptions,
    read_class_list,
    read_class_map,
    read_class_shares,
    read_classes,
)

NAMES = ["zebra", "no", "ant eater"]


@pytest.fixture
def saved(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return saved


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "['zebra', 'no', 'ant eater']\n"),
        ("a.txt", "[zebra, no, ant eater]"),
        ("a.py", 'CLASSES = (\n  "zebra",\n  "no",\n  "ant eater",\n)\n'),
        ("a.txt", "{2: 'ant eater',\n 0: 'zebra',\n 1: 'no'}"),
        ("a.txt", "# The model's order\nzebra\nno\nant eater"),
        ("a.txt", "```text\nzebra\nno\nant eater\n```\n"),
        ("a.txt", "3. ant eater\n1. zebra\n2. no\n"),
        ("a.txt", "2: 'ant eater',\n0: 'zebra',\n1: 'no'\n"),
        ("a.txt", "ant eater 2\nzebra 0\nno 1\n"),
        ("a.txt", "n00000009 zebra\nn00000001 no\nn00000005 ant eater\n"),
        ("a.txt", "n00000005 3 ant eater\nn00000009 1 zebra\nn00000001 2 no\n"),
        ("a.txt", "names:\n- zebra\n- no\n- ant eater\n"),
        ("a.csv", "ant eater,2\nzebra,0\nno,1\n"),
        ("a.csv", '"9","ant eater"\n"2","zebra"\n"5","no"\n'),
        ("a.csv", "class_index,class\n2,ant eater\n0,zebra\n1,no\n"),
        ("a.csv", "label,name\n2,ant eater\n0,zebra\n1,no\n"),
        ("a.csv", "ClassId,SignName\n2,ant eater\n0,zebra\n1,no\n"),
        ("a.csv", "Nr;Tier\n3;ant eater\n1;zebra\n2;no\n"),
        ("a.csv", ",name,class_id\n0,ant eater,2\n1,zebra,0\n2,no,1\n"),
        ("a.csv", ",0\n0,zebra\n1,no\n2,ant eater\n"),
        ("a.csv", "name,count\nzebra,3\nno,1\nant eater,2\n"),
        ("a.csv", "index,mid,display_name\n1,/m/1,no\n0,/m/0,zebra\n2.0,/m/2,ant eater\n"),
        ("a.json", '{"ant eater": 2, "zebra": 0, "no": 1}'),
        ("a.json", '{"3": "ant eater", "1": "zebra", "2": "no"}'),
        ("a.json", '{"label2id": {"ant eater": "2", "zebra": "0", "no": "1"}, "size": 224}'),
        ("a.json", '{"1": ["n00000001", "no"], "0": ["n00000002", "zebra"], "2": ["ant eater"]}'),
        ("a.json", '[[2, "ant eater"], [0, "zebra"], [1, "no"]]'),
        ("a.json", '{"2": {"name": "ant eater"}, "0": {"name": "zebra"}, "1": {"name": "no"}}'),
        (
            "a.json",
            '{"categories": [{"id": 7, "name": "ant eater", "supercategory": "x"},'
            '{"id": 1, "name": "zebra"}, {"id": 2, "name": "no"}]}',
        ),
        ("data.yaml", "train: ../a\nnc: 3\nnames:\n  2: ant eater\n  0: zebra\n  1: no\n"),
        ("data.yml", "nc: 3\nnames: ['zebra', no, ant eater]  # three\n"),
    ],
)
def test_class_lists_go_by_their_stated_numbers(saved, name, text):
    assert read_class_list([saved(name, text)]) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["20 mph", "10 mph", "0 mph"],
        ["2 euro", "1 euro"],
        ["class 2", "class 1"],
        ["Boeing 747", "Airbus 320"],
        ["10", "2", "1"],
        ["[noise]", "speech"],
    ],
)
def test_numbers_that_are_part_of_names_stay(saved, names):
    assert read_class_list([saved("a.txt", "\n".join(names))]) == names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("class\nlabel\nbottle", ["label", "bottle"]),
        ("choice\nprime\nselect", ["choice", "prime", "select"]),
        ("no label\nlabel", ["no label", "label"]),
    ],
)
def test_a_class_may_look_like_a_title(saved, text, names):
    assert read_class_list([saved("a.txt", text)]) == names


def test_classes_called_by_numbers(saved):
    assert read_class_list([saved("a.json", '{"1": 0, "2": 2, "10": 1}')]) == ["1", "10", "2"]
    assert read_class_list([saved("a.csv", "index,class\n1,7\n0,9\n")]) == ["9", "7"]


def test_stated_ids_name_the_classes(saved):
    listed = read_classes([saved("a.txt", "n00000002 2 cat\nn00000001 1 dog\n")])
    assert listed.by_id == {"1": "dog", "n00000001": "dog", "2": "cat", "n00000002": "cat"}
    assert read_classes(["dog,cat"]).by_id == {"0": "dog", "1": "cat"}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id,name\n0,cat\n0,dog\n", "number 0 to both 'cat' and 'dog'"),
        ("a.csv", "id,name\n0,cat\n,dog\n", "but not 'dog'"),
        ("a.csv", "id,colour,animal\n0,red,cat\n1,tan,dog\n", "Call the one with the classes"),
        ("a.json", '{"model": "resnet", "version": "two"}', "must hold a list of names"),
        ("a.json", '["cat",\n"dog"', "line 2: this is not JSON"),
        ("a.yaml", "names: [cat, dog", "not valid YAML"),
        ("a.pbtxt", "item {\n id: 1\n name: 'cat'\n}\n", "is not a class's name"),
        ("a.csv", "id,name\n1,cat\n0,dog\n2?,emu\n", "but not 'emu'"),
        ("a.txt", "label\nbottle\ncap\n", "'label' may be a class, or the title"),
        ("a.csv", "bottle\nlabel\ncap\nbox\n", "'label' may be a class, or the title"),
        ("a.csv", "id,name\n", "at least two classes"),
        ("a.json", "", "at least two classes"),
    ],
)
def test_unclear_class_lists_are_refused(saved, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read_class_list([saved(name, text)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'class,description\npet,"a cat, or a dog"\nrest,\n'),
        ("a.json", '[{"name": "pet", "description": "a cat, or a dog"}, {"name": "rest"}]'),
        ("a.json", '{"pet": "a cat, or a dog", "rest": null}'),
        ("a.yaml", "classes:\n  pet: a cat, or a dog\n  rest:\n"),
    ],
)
def test_descriptions(saved, name, text):
    given = [saved(name, text)]
    assert read_class_list(given) == ["pet", "rest"]
    assert read_class_descriptions(given) == {"pet": "a cat, or a dog"}
    assert read_class_descriptions(["pet,rest"]) == read_class_descriptions([]) == {}


def test_a_code_fence_around_a_table_is_no_class(saved):
    table = saved("a.csv", "```csv\nclass,description\npet,a cat\nrest,other things\n```\n")
    assert read_class_list([table]) == ["pet", "rest"]


@pytest.mark.parametrize(("last", "more"), [("Total,7", []), ("Total,5", ["Total"])])
def test_a_last_row_is_no_class_if_it_sums_the_others(saved, last, more):
    table = saved("a.csv", f"class,count\nShell,3\nEsso,4\n{last}\n")
    assert read_class_list([table]) == ["Shell", "Esso", *more]


def test_class_maps_in_every_form(saved):
    mapping = {"tabby": "cat", "7": "cat", "pug": "dog"}
    forms = [
        saved("a.csv", "label,class,images\ntabby,cat,3\n7,cat,1\nmug,,9\npug,dog,2\n"),
        saved("a.yaml", "cat: [tabby, 7]\ndog: [pug]\n"),
        {"tabby": "cat", 7: "cat", "pug": "dog", "mug": None},
        pd.Series(mapping),
        pd.DataFrame({"from": [*mapping, "mug"], "to": [*mapping.values(), None]}),
    ]
    assert [read_class_map(form) for form in forms] == [mapping] * len(forms)
    assert read_class_map({"label": "tag", "pug": "dog"}) == {"label": "tag", "pug": "dog"}
    with pytest.raises(InputError, match="'pug' is mapped to both"):
        read_class_map({"cat": ["pug"], "dog": ["pug"]})
    with pytest.raises(InputError, match="a dict or a data frame, not int"):
        read_class_map(3)


@pytest.mark.parametrize(
    "text",
    [
        "class,count\ncat,7.5\ndog,0\n",
        "Class;Share (%)\ncat;7,5%\ndog;0%\n",
        '{"cat": 7.5, "dog": 0}',
        "name,share\ncat,7.5\ndog,0\nTotal,7.5\n",
    ],
)
def test_class_shares(saved, text):
    assert read_class_shares(saved("a.txt", text)) == {"cat": 7.5, "dog": 0}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("cat,-1", "line 2: '-1' is not a share"),
        ("cat,1\ndog,", "line 3: '' is not a share"),
        ("cat,1\ncat,2", "'cat' has two shares"),
        ("cat,0.5\ndog,50%", "percentages are mixed"),
        ('cat,"1,200"\ndog,800', "may be thousands"),
        ('cat,"1,200"\ndog,1', "may be thousands"),
        ("cat,0", "no class a share"),
    ],
)
def test_unclear_shares_are_refused(saved, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_class_shares(saved("a.csv", f"class,share\n{rows}\n"))
