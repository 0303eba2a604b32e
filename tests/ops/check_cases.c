/* The comparison of compare.h as a plain program: for work on a kernel, and for compute-sanitizer. */
#include "compare.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: check-cases [OPTION...] [FILTER | 'CASE']\n"
    "Compares cases of the table with the CPU's f64 results. Lists are separated by commas.\n"
    "  --on LIST      cuda, cpu (default), or values of FG_CPU_ISA\n"
    "  --types LIST   f64, f32, tf32, bf16, f16; default: all but tf32\n"
    "  --sets LIST    small, random:N, layers, medium:N, general:N, odd:N, large;\n"
    "                 default: small,random:1000,layers,medium:200,general:1000\n"
    "  --extras LIST  twice (the same bits), unfused, recorded\n"
    "  --jobs N       cases at a time; default: one a core for cuda, else 1\n"
    "  --threads N    of each CPU context; default 1\n"
    "  --verbose      print each case before it runs\n"
    "FILTER lists ops, or elementwise, reduce, shape, product, loss, conv, depthwise, pointwise, dense,\n"
    "involution, columns, pool, norm, mask, index, resize. CASE is one case, as a failure prints it;\n"
    "see cases/cases.h.\n";

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"on", 1, NULL, 'o'},      {"types", 1, NULL, 't'}, {"sets", 1, NULL, 's'},
        {"extras", 1, NULL, 'e'},  {"jobs", 1, NULL, 'j'},  {"threads", 1, NULL, 'n'},
        {"verbose", 0, NULL, 'v'}, {"help", 0, NULL, 'h'},  {0}};
    comparison what = {"cpu", "f64,f32,bf16,f16", "small,random,layers,medium,general", .threads = 1};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'o': what.subjects = optarg; break;
        case 't': what.types = optarg; break;
        case 's': what.sets = optarg; break;
        case 'e': what.extras = optarg; break;
        case 'j': what.jobs = (int)strtol(optarg, NULL, 10); break;
        case 'n': what.threads = (int)strtol(optarg, NULL, 10); break;
        case 'v': what.verbose = true; break;
        case 'h': fputs(usage, stdout); return 0;
        default: fputs(usage, stderr); return 2;
        }
    }
    if (argc - optind > 1) {
        fputs(usage, stderr);
        return 2;
    }
    what.filter = argv[optind];
    if (what.filter && strchr(what.filter, '='))
        what.sets = NULL;
    const comparison_result result = compare_cases(&what);
    printf("%zu cases, %zu comparisons, %zu failures; the worst error that passed was %.2f of its tolerance\n",
           result.cases, result.comparisons, result.failures, result.worst);
    return result.failures > 0 || result.comparisons == 0;
}
