/* MPICH with a faulty MPI_Allreduce on rank 1, for --mpi-library. FAULT chooses the fault. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
	const char *fault = getenv("FAULT");
	int rank, code;

	PMPI_Comm_rank(comm, &rank);
	if (rank != 1 || count < 16)
		return PMPI_Allreduce(in, out, count, type, op, comm);
	fprintf(stderr, "the library's own words\n");
	if (!strcmp(fault, "abort"))
		PMPI_Abort(comm, 7);
	while (!strcmp(fault, "hang"))
		pause();
	code = PMPI_Allreduce(in, out, count, type, op, comm);
	*(char *)out ^= 1;
	return strcmp(fault, "error") ? code : MPI_ERR_COUNT;
}
