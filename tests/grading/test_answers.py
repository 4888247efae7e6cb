"""One reading of a final answer serves `correct_number` and the verdict."""

import pytest

from tuneloft.grading.measures import final_number
from tuneloft.grading.text import correct_number

NUMBERS = [
    ("10 + 9", "19", 0),
    ("What is 10 + 9?", "19", 0),
    (r"\boxed{10 + 9}", "19", 0),
    ("The answer is 10 + 9", "10", 0),
    ("What is 18 - 9?", "9", 0),
    (r"1 \times 9", "9", 0),
    ("38/2", "19", 0),
    ("10 + 9 = 19", "19", 1),
    (r"\boxed{10 + 9 = 19}", "19", 1),
    ("The answer is 7, since 10 - 7 = 3.", "7", 1),
    ("The answer is 3. No, the answer is 4.", "4", 1),
    ("**Answer:**\n\n**18** eggs, from 2 hens", "18", 1),
    ("It costs $18/hour.", "18", 1),
    ("- 18 - that is all", "18", 1),
    (r"\boxed{4-7i}", "4", 0),
    (r"\boxed{4i}", "4", 0),
    (r"\boxed{4, 5}", "4", 0),
    (r"It is 2\sqrt{3}", "3", 0),
    (r"The answer is $2\pi$", "2", 0),
    (r"\frac{\pi}{2}", "2", 0),
    ("(5, 9)", "9", 0),
    ("5²", "5", 0),
    (r"\boxed{10{,}080}", r"10,\!080", 1),
    ("1.8", r"1\frac{4}{5}", 1),
    ("-0.5", r"-\dfrac12", 1),
    ("0.333333", "1/3", 1),
    ("0.33", "1/3", 0),
    (r"3 \times 10^{8}", "300,000,000", 1),
    ("50%", "0.5", 1),
    ("50", r"50\%", 1),
    ("90 degrees", r"90^\circ", 1),
    ("It is 12", "12 cm", 1),
    ("5", "x = 5", 1),
    ("１５個です", "15", 1),
    ("12", "She pays 3 * 4 = 12 dollars.", 1),
    ("12", r"Multiply: $4 \cdot 3 = \boxed{12}$, for 4 pens.", 1),
    ("<think>It is 31", "31", 0),
]


@pytest.mark.parametrize(("text", "reference", "score"), NUMBERS)
def test_a_number_scores_the_same_as_a_reward_and_in_the_verdict(text, reference, score):
    assert correct_number([text], reference) == [score]
    assert final_number(text, reference) == score


@pytest.mark.parametrize(
    ("text", "reference", "score"),
    [
        ("The answer is 2 + 3x.", "3x+2", 1),
        ("So the root is 4 − 7i", "4-7i", 1),
        (r"We get \(p - q\) at last.", "p - q", 1),
        (r"\boxed{-2, 1}", "1,-2", 1),
        (r"\boxed{1}", "1,-2", 0),
        (r"\boxed{(3,4)}", "(3,4]", 0),
        (r"\boxed{5}", "x + y = 5", 0),
        (r"\boxed{\text{east}}", r"\text{east}", 1),
        (r"\boxed{\text{west}}", r"\text{east}", 0),
        (r"\boxed{3}", r"3\sqrt{13}", 0),
        ("<think>3x+2", "3x+2", 0),
    ],
)
def test_a_formula_is_compared_whole(text, reference, score):
    assert correct_number([text], reference) == [score]
