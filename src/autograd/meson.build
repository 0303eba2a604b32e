sources += files('backward.c', 'gradients.c', 'leaf.c', 'saved.c', 'tape.c')
foreach tool : ['diagnose', 'dot', 'gradcheck', 'leak', 'print', 'profile', 'text', 'walk', 'watch']
  sources += files('tools' / tool + '.c')
endforeach
