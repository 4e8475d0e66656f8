"""First words for the prompts that the model writes itself, to spread them over subjects."""

import random

_FORMS = (
    "Write a short story about", "Write a poem about", "Write an essay on", "Write a letter to",
    "Write a speech about", "Write a review of", "Write a news article about", "Write an email",
    "Write a dialogue between", "Describe", "Create a plan for", "Give me five ideas for",
    "Suggest a title and an outline for a text on", "Tell me about", "Summarize the history of",
    "Explain", "Explain to a child", "What is the role of", "What are the main problems of",
    "Discuss the effects of", "List the pros and cons of", "Give me advice on",
)  # fmt: skip
_SUBJECTS = (
    "the ocean", "ancient", "modern", "a city", "a family", "school", "music", "cooking", "health",
    "money", "a small business", "climate", "space", "animals", "plants", "sport", "the law",
    "government", "war", "art", "film", "books", "language", "religion", "energy", "chemical",
    "the human", "physics", "medicine", "computer", "artificial", "social", "trade", "farming",
    "engineering", "philosophy", "a journey", "friendship", "work", "the economy",
)  # fmt: skip
_QUESTIONS = (
    "What", "Why", "How", "How do I", "How does", "What is the difference between", "Can you",
    "Who", "Which", "Is it true that", "What would happen if", "Compare", "I need help with", "I'm",
    "My", "Hi!", "Please", "Should I", "Provide", "Analyze", "Design", "Evaluate",
)  # fmt: skip
_ROLES = ("You are a", "Act as a", "Imagine that you are", "Play the part of", "Answer as if you")
_CODE = (
    "Write a Python function that", "Write a Python program to", "Implement a", "Write a Java",
    "Write a C++ function", "Write a JavaScript function", "Write a SQL query", "Write a class",
    "Create an HTML page", "Fix the bug in this code:\n```python\n", "Write a function to find",
    "What does this code do?\n```", "Write an algorithm that", "Given a list of integers,",
)  # fmt: skip
_MATHS = (
    "Solve for x:", "Find the", "Calculate the", "What is the probability", "A shop sells",
    "A train", "If a", "There are", "A rectangle has", "Simplify", "How many", "Let f(x) =",
    "Tom has", "A bag contains", "Prove that", "The sum of", "Here is a riddle:", "Two people",
)  # fmt: skip
_TEXT_WORK = (
    'Rewrite this sentence: "', 'Correct the grammar: "', 'Summarize this passage: "',
    'List the names and dates in this text: "', 'Turn this into JSON: "', 'Make a table from: "',
    'Is this review positive or negative? "', 'Read the text and answer the question. Text: "',
)  # fmt: skip


def draw_opening(rng: random.Random) -> str:
    """A few random words for the model to continue as a prompt. Now and then there are none."""
    form_with_subject = f"{rng.choice(_FORMS)} {rng.choice(_SUBJECTS)}"
    form_alone = rng.choice(_FORMS)
    weight_by_category = {
        (form_with_subject, form_alone): 32,
        _QUESTIONS: 20,
        _ROLES: 8,
        _CODE: 14,
        _MATHS: 14,
        _TEXT_WORK: 7,
        ("",): 5,
    }
    (category,) = rng.choices(list(weight_by_category), list(weight_by_category.values()))
    return rng.choice(category)
