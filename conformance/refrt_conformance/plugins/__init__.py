"""`refrt ep check`: finds out what a plugin claims, generates work for exactly that, and says what goes wrong.

`claims` asks the plugin. `nodes` and `graphs` make models, and `jobs` names them as cases. In a `child` process,
`hosting` runs and judges a model, and `scenarios` and `contexts` put it to harder uses. `diagnosis` shrinks and
explains a failure, and `course` leads through all of it, several cases at a time.
"""
