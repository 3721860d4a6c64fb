"""One description for each built-in family, in a module that has the name of transformers' own folder."""
