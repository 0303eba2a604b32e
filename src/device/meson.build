sources += files(
  'access.c',
  'capture.c',
  'faults.c',
  'inputs.c',
  'open.c',
  'pool.c',
  'quota.c',
  'random.c',
)
