sources += files('backward.c', 'leaf.c', 'tape.c')
# The tools that check and show the engine
sources += files('diagnose.c', 'dot.c', 'gradcheck.c', 'leak.c', 'print.c', 'profile.c', 'text.c', 'walk.c', 'watch.c')
