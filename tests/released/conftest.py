# A frozen program runs only as a user's project, in a scratch folder.
collect_ignore = ["0878e62", "b9c758b"]
