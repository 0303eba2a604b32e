# tests/dist/run.py starts this under mpirun. It exports its own MPI_Test, to watch the library's.
if with_mpi
  test_programs += executable('scenarios', 'scenarios.c', dependencies: [fusegrad_dist_dep, mpi], export_dynamic: true,
                              override_options: ['optimization=1'], build_by_default: false)
endif
