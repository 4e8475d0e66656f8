"""Each kind of drafter, in the form in which it is trained."""
