"""`vecenv report`, on folders of Monitor files."""

import csv
import io
import json
import re

import numpy as np
import pytest
from stable_baselines3.common.monitor import ResultsWriter, load_results

from vecenv._cli import main

stats = pytest.importorskip("scipy.stats")


def write_run(folder, returns, name="monitor.csv", env_id="CartPole-v1", start=100.0):
    folder.mkdir(parents=True, exist_ok=True)
    writer = ResultsWriter(str(folder / name), {"t_start": start, "env_id": env_id})
    for number, reward in enumerate(returns):
        writer.write_row({"r": round(float(reward), 6), "l": 10, "t": number + 0.25})
    writer.close()
    return folder / name


@pytest.fixture
def report(capsys):
    def call(*words, status=0):
        assert main(["report", *map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)["groups"]

    return call


def test_the_intervals_are_scipys(tmp_path, report):
    random, finals = np.random.default_rng(0), {}
    for name, n_runs, spread in (("b", 5, 10), ("a", 3, 90), ("alone", 1, 1)):
        for seed in range(n_runs):
            for index in range(2):
                write_run(
                    tmp_path / name / str(seed), random.normal(50, spread, 90), f"{index}.monitor.csv", start=index / 2
                )
        finals[name] = [load_results(tmp_path / name / str(seed))["r"][-100:].mean() for seed in range(n_runs)]
    first, second, alone = report(*(tmp_path / name for name in finals))
    assert (first["name"], first["runs"], first["steps"], first["difference"]) == ("b", 5, 1800, None)
    assert first["interval"] == pytest.approx(stats.ttest_1samp(finals["b"], 0).confidence_interval())
    welch = stats.ttest_ind(finals["a"], finals["b"], equal_var=False)
    assert second["difference_interval"] == pytest.approx(welch.confidence_interval())
    assert second["best"] == str(tmp_path / "a" / str(np.argmax(finals["a"])))
    assert (
        alone["mean"] == pytest.approx(finals["alone"][0]) and alone["interval"] is alone["difference_interval"] is None
    )


def through_a_spreadsheet(text, delimiter=",", ending="\r\n", quoting=csv.QUOTE_MINIMAL):
    rows = [row + [""] * (3 - len(row)) for row in csv.reader(text.splitlines())]
    rows[2:] = [[cell.replace(".", "," if delimiter == ";" else ".") for cell in row] for row in rows[2:]]
    csv.writer(saved := io.StringIO(), delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(rows)
    return saved.getvalue()


SAVED_AGAIN = {
    "a byte order mark": lambda text: "\ufeff" + through_a_spreadsheet(text),
    "semicolons and decimal commas": lambda text: through_a_spreadsheet(text, ";"),
    "tabs": lambda text: through_a_spreadsheet(text, "\t", "\r"),
    "quoted numbers": lambda text: through_a_spreadsheet(text, quoting=csv.QUOTE_ALL),
    "no last line ending": lambda text: through_a_spreadsheet(text).rstrip(),
    "empty rows": lambda text: through_a_spreadsheet(text) + ",,\r\n\r\n",
    "no first line": lambda text: text.partition("\n")[2],
    "a cut last line": lambda text: text + "900.5,10,3",
    "a line that was cut early": lambda text: text + "90",
}


@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_a_file_that_was_saved_again_reads_the_same(change, tmp_path, report):
    path = write_run(tmp_path, [1.5, -2.25, 1000.125])
    clean = report(tmp_path)
    path.write_bytes(SAVED_AGAIN[change](path.read_text()).encode())
    assert report(tmp_path) == clean


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: text.replace("1.5", "01-May").encode(), "line 3 is '01-May"),
        (lambda text: text.replace("-2.25", "nan").encode(), "line 4"),
        (lambda text: text.replace("r,l,t", "reward,l,t").encode(), "columns reward, l, t"),
    ],
)
def test_the_error_names_the_cause(change, cause, tmp_path, report):
    path = write_run(tmp_path, [1.5, -2.25])
    path.write_bytes(change(path.read_text()))
    said = report(tmp_path, status=1)
    assert cause in said and str(path) in said


def test_rl_zoo3s_logs_have_a_group_for_each_algorithm_and_environment(tmp_path, report):
    for name in ("ppo/CartPole-v1_1", "ppo/CartPole-v1_2", "ppo/Acrobot-v1_1", "a2c/CartPole-v1_1"):
        env_id = name[4:-2]
        write_run(tmp_path / name, [1], "0.monitor.csv", env_id)
        (tmp_path / name / env_id).mkdir()
        (tmp_path / name / env_id / "args.yml").touch()
    found = [(each["name"], each["runs"]) for each in report(tmp_path)]
    assert found == [("a2c", 1), ("ppo on Acrobot-v1", 1), ("ppo on CartPole-v1", 2)]


def test_folders_that_are_ambiguous_or_empty(tmp_path, report):
    assert "no sweep and no Monitor file" in report(tmp_path, status=1)
    write_run(tmp_path / "0/train", [])
    assert report(tmp_path)[0]["failed"][0]["error"] == "It has no finished episode."
    write_run(tmp_path / "0/eval", [1])
    assert "so it is not one run" in report(tmp_path, status=1)


def test_the_page_needs_no_network_and_names_stay_text(tmp_path, report):
    name = "_a&amp;$x^$"
    for seed in range(2):
        write_run(tmp_path / name / str(seed), np.arange(150) + seed)
    report(tmp_path / name, "--html", tmp_path / "new/page.html", "--plot", tmp_path / "curves.pdf")
    page = (tmp_path / "new/page.html").read_text()
    assert "<td>_a&amp;amp;$x^$</td>" in page and ">_a&amp;amp;$x^$ (2 runs)</text>" in page
    assert not re.search("https?:|<script", page) and (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")
