"""Taking in the files of Craftax_Baselines and its language-model fork. Nothing is unpickled."""
