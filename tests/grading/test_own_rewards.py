import os

import psutil
import pytest
from studio_process import wait_until

from tuneloft.errors import InputError
from tuneloft.grading.catalog import STARTER_CODE, STARTER_NAME, check_rewards
from tuneloft.grading.scorer import Scorer
from tuneloft.recipe.reward import Reward

PROMPTS = [[{"role": "user", "content": "Say something"}]] * 2
COLUMNS = {"answer": ["Yes.", None], "level": [1, 2], "two words": ["a", "b"]}


def score(code, name="mine", **settings):
    with Scorer([Reward(name=name, code=code, **settings)]) as scorer:
        scores = scorer.judge(PROMPTS, ["Yes.", "no"], [[5, 6, 7], [8]], COLUMNS, seed=0)[name]
    return [one.value for one in scores]


def test_the_starter_works_as_it_is():
    assert score(STARTER_CODE, STARTER_NAME) == [1, 0]


@pytest.mark.parametrize(
    ("code", "scores"),
    [
        ("def mine(completion_ids, **_): return [len(ids) for ids in completion_ids]", [3, 1]),
        (
            "def mine(prompts, level): return [len(p[0]['content']) * n for p, n in zip(prompts, level)]",
            [13, 26],
        ),
        ("def mine(answer): return (a and True for a in answer)", [1, None]),
        ("def mine(**columns): return [word == 'b' for word in columns['two words']]", [0, 1]),
        ("async def mine(completions): return [len(c[0]['content']) for c in completions]", [4, 2]),
        ("import numpy\ndef mine(level): return numpy.array(level, 'float32') / 2", [0.5, 1]),
        ("def mine(level):\n print('{\"value\": [9, 9]}')\n return level", [1, 2]),
    ],
)
def test_a_function_has_trls_signature(code, scores):
    assert score(code) == scores


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "def half(n):\n    return 1 / n\ndef mine(**_):\n    return [half(0)]",
            "line 2: ZeroDivision.*\n +return 1 / n",
        ),
        ("\nimport no_such_module\ndef mine(): pass", "line 2: ModuleNotFoundError"),
        ("def mine(**_): return 1.0", "returned 1.0. Return a list"),
        ("def mine(**_): return [1.0]", "1 scores for 2 completions"),
        ("def mine(**_): return [1, '2']", "gave the score '2'"),
        ("def mine(**_): return [1, float('nan')]", "gave the score nan"),
        ("def mine(levle): pass", "takes `levle`, which is not given. Choose from: answer, level"),
        ("import os\ndef mine(): os._exit(3)", r"ended its process \(status 3\)"),
    ],
)
def test_an_error_says_what_and_where(code, message):
    with pytest.raises(InputError, match=f"The reward mine.*{message}"):
        score(code)


def test_the_time_limit_names_the_line():
    with pytest.raises(InputError, match=r"line 3: still running after 0.3 s(?s:.*)raise its time_limit"):
        score("import time\ndef mine():\n    time.sleep(600)", time_limit=0.3)


def test_code_that_will_not_be_interrupted_is_ended_with_what_it_started(tmp_path):
    code = f"""
import os, signal, subprocess, time
child = subprocess.Popen(["sleep", "600"])
open({str(tmp_path / "pids")!r}, "w").write(f"{{os.getpid()}} {{child.pid}}")
def mine():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(600)
"""
    with pytest.raises(InputError, match="still running"):
        score(code, time_limit=0.1)

    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert os.getpid() not in pids
    wait_until(lambda: not any(map(is_running, pids)), seconds=10)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_checking_runs_none_of_it(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef mine(): pass"

    check_rewards([Reward(name="mine", code=code)], has_answers=False)

    assert not (tmp_path / "ran").exists()


def test_it_keeps_its_globals_and_is_not_handed_the_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_for_tests")
    code = (
        "import os\ncalls = []\ndef mine():\n calls.append(1)\n return [len(calls), 'HF_TOKEN' in os.environ]"
    )

    with Scorer([Reward(name="mine", code=code)]) as scorer:
        judged = [scorer.judge(PROMPTS, ["a", "b"], None, {}, seed)["mine"] for seed in range(2)]
    scores = [[one.value for one in step] for step in judged]

    assert scores == [[1, 0], [2, 0]]


def test_a_flood_of_printing_is_cut_short_in_the_log(capfd):
    code = "def mine(level):\n print('first')\n for _ in range(300): print('x' * 100_000)\n return level"
    with Scorer([Reward(name="mine", code=code)]) as scorer:
        scores = scorer.judge(PROMPTS, ["Yes.", "no"], None, COLUMNS, seed=0)["mine"]

    log = capfd.readouterr().err
    assert [one.value for one in scores] == [1, 2]
    assert log.startswith("first\nxxx") and log.endswith("has printed 1 MB. The rest is left out.\n")
    assert len(log) < 2**20 + 100
    assert scorer.printed() == "first\n" + "x" * 9994 + "\n[The rest is not shown.]"
