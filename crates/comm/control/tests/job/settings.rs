//! Options, variables and the launchers' variables.

use std::time::Duration;

use burnring_control::{Resolved, Settings, read_token_file};
use burnring_core::{CommResult, ErrorKind};

use crate::harness::*;

fn resolve(variables: &str) -> CommResult<Resolved> {
    Resolved::new(&with_variables(variables))
}

#[test]
fn with_nothing_set_a_process_is_alone() {
    let it = resolve("").unwrap();
    assert_eq!((it.rank, it.world_size, it.local_rank, it.launcher), (0, 1, None, None));
    assert_eq!([it.backend, it.transport], ["native", "auto"]);
    let timeouts = [it.connect_timeout, it.timeout, it.heartbeat_timeout];
    assert_eq!(timeouts, [300, 1800, 30].map(Duration::from_secs));
}

#[test]
fn variables_are_read_as_meant() {
    let settings = Settings::new().environment(|name| {
        let value = match name {
            "RANK" => " 1",
            "WORLD_SIZE" => "02\r\n",
            "BURNRING_BACKEND" => "NCCL",
            "BURNRING_INSECURE" => "True",
            "BURNRING_TIMEOUT" => "1.5",
            "BURNRING_CONNECT_TIMEOUT" => "20s",
            "BURNRING_HEARTBEAT_TIMEOUT" => "1e30",
            "BURNRING_PORT_RANGE" => "3000 - 3010",
            _ => " ",
        };
        Some(value.to_owned())
    });
    let it = Resolved::new(&settings).unwrap();
    assert_eq!((it.rank, it.world_size, it.local_rank), (1, 2, None));
    assert_eq!([it.backend, it.transport], ["nccl", "auto"]);
    assert_eq!([it.timeout, it.connect_timeout], [1500, 20_000].map(Duration::from_millis));
    assert!(std::time::Instant::now().checked_add(it.heartbeat_timeout).is_some());
}

#[test]
fn a_newcomer_needs_no_rank() {
    let it = resolve("BURNRING_JOIN=1 WORLD_SIZE=4 LOCAL_RANK=2 BURNRING_MIN_RANKS=3").unwrap();
    assert_eq!((it.join_running, it.local_rank), (true, Some(2)));
}

#[test]
fn the_local_rank_is_read_beside_a_rank_that_is_given_in_code() {
    let settings = with_variables("LOCAL_RANK=3").rank(1).world_size(2);
    assert_eq!(Resolved::new(&settings).unwrap().local_rank, Some(3));
    assert_eq!(resolve("LOCAL_RANK=-1").unwrap().local_rank, None);
}

#[test]
fn an_option_beats_its_variable() {
    let settings = with_variables("RANK=x WORLD_SIZE=9 BURNRING_TIMEOUT=x BURNRING_TRANSPORT=shm");
    let settings = settings.rank(2).world_size(3).timeout(Duration::from_secs(5)).transport("TCP");
    let it = Resolved::new(&settings).unwrap();
    assert_eq!((it.rank, it.world_size, it.timeout.as_secs()), (2, 3, 5));
    assert_eq!(it.transport, "tcp");
}

#[test]
fn a_bad_variable_is_named() {
    for pair in [
        "RANK=one",
        "RANK=-1",
        "BURNRING_MIN_RANKS=0",
        "BURNRING_MIN_RANKS=3",
        "BURNRING_JOIN=maybe",
        "RANK=2",
        "WORLD_SIZE=0",
        "WORLD_SIZE=1025",
        "WORLD_SIZE=",
        "RANK=",
        "LOCAL_RANK=x",
        "MASTER_PORT=65536",
        "MASTER_PORT=0",
        "MASTER_ADDR=http://node",
        "BURNRING_INSECURE=maybe",
        "BURNRING_IFNAME=absent0",
        "BURNRING_PORT_RANGE=9-3",
        "BURNRING_ADVERTISE_ADDR=node:80",
        "BURNRING_TOKEN_FILE=absent/token",
        "BURNRING_TIMEOUT=0",
        "BURNRING_CONNECT_TIMEOUT=nan",
        "BURNRING_HEARTBEAT_TIMEOUT=-5",
    ] {
        let outcome = resolve(&format!("RANK=0 WORLD_SIZE=2 {pair}"));
        assert_says(&outcome, &[pair.split_once('=').unwrap().0]);
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidSetting);
    }
    assert_says(&Resolved::new(&job_of(2).rank(2)), &["rank 2 is outside a world of 2"]);
}

#[test]
fn each_launcher_is_recognised() {
    let slurm = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=7";
    let torch = "RANK=2 WORLD_SIZE=3 LOCAL_RANK=0";
    let open_mpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0";
    for (variables, name) in [
        (format!("{torch} BURNRING_LAUNCHER=burnring"), "burnring run"),
        (format!("{torch} TORCHELASTIC_RUN_ID=none {open_mpi}"), "torchrun"),
        (format!("{torch} KUBERNETES_SERVICE_HOST=10.0.0.1 PET_NODE_RANK=9"), "Kubernetes"),
        (torch.to_owned(), "RANK and WORLD_SIZE"),
        (open_mpi.to_owned(), "Open MPI"),
        ("PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0".to_owned(), "MPICH"),
    ] {
        let it = resolve(&format!("{slurm} {variables}")).unwrap();
        assert_eq!((it.launcher, it.rank, it.world_size), (Some(name), 2, 3));
        assert_eq!(it.local_rank, Some(0));
    }
    for variables in [
        slurm,
        &format!("{slurm} PMI_RANK=5 PMI_SIZE=7"),
        &format!("{slurm} SLURM_NTASKS= SLURM_TASKS_PER_NODE=2(x3),1"),
        &format!(
            "{slurm} SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=7 ENVIRONMENT=BATCH SLURM_STEP_ID=0"
        ),
    ] {
        let it = resolve(variables).unwrap();
        assert_eq!((it.launcher, it.rank, it.world_size), (Some("Slurm"), 5, 7));
        assert_eq!(it.local_rank, Some(1));
    }
    let it = resolve("PET_NODE_RANK=1 PET_NNODES=2").unwrap();
    assert_eq!((it.launcher, it.rank, it.world_size), (Some("Kubeflow Trainer"), 1, 2));
}

#[test]
fn a_batch_script_or_an_allocation_s_shell_is_one_process() {
    for kind in ["ENVIRONMENT=BATCH", "SLURM_STEP_ID=4294967290"] {
        let it = resolve(&format!("SLURM_PROCID=0 SLURM_NTASKS=4 {kind}")).unwrap();
        assert_eq!((it.launcher, it.world_size), (None, 1));
    }
}

#[test]
fn a_launch_on_several_hosts_says_what_it_lacks() {
    let mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    assert_says(&join(with_variables(mpi)), &["MASTER_ADDR is not set"]);
    let slurm = "SLURM_PROCID=1 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=n[07-08]";
    for variables in [slurm, &format!("{mpi} SLURM_JOB_NODELIST=n[07,09]")] {
        assert_says(&join(with_variables(variables)), &["rank 0 is at n07", "BURNRING_TOKEN"]);
    }
}

/// The variables are those that Slurm 22.05 gave.
#[test]
fn a_heterogeneous_step_meets_in_its_lowest_component() {
    let task = "SLURM_PROCID=1 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_HET_SIZE=3";
    for kind in ["HET", "PACK"] {
        let lists = ["z[08-10]", "m[1-2]", "a1"].into_iter().enumerate();
        let lists = lists.map(|(at, list)| format!("SLURM_JOB_NODELIST_{kind}_GROUP_{at}={list}"));
        let lists = Vec::from_iter(lists).join(" ");
        for (step, master) in [("a1,z[09-10]", "z09"), ("a1,m2", "m2"), ("m[1-2]", "m1")] {
            let variables = format!("{task} {lists} SLURM_STEP_NODELIST={step}");
            assert_says(&join(with_variables(&variables)), &[&format!("rank 0 is at {master}")]);
        }
    }
}

#[test]
fn tasks_that_see_rank_0_elsewhere_than_on_the_first_node_ask_for_its_address() {
    let step = "SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NODELIST=a1,z2";
    for (rank, node, expected) in [
        (0, "z2", "MASTER_ADDR is not set"),
        (1, "a1", "MASTER_ADDR is not set"),
        (1, "z2", "rank 0 is at a1"),
    ] {
        let task = format!("SLURM_PROCID={rank} SLURM_NODEID={rank} SLURMD_NODENAME={node}");
        assert_says(&join(with_variables(&format!("{step} {task}"))), &[expected]);
    }
}

#[test]
fn a_pytorchjob_s_rank_is_that_of_a_pod() {
    let pod = "RANK=1 PET_NODE_RANK=1 PET_NNODES=3 PET_NPROC_PER_NODE=4 WORLD_SIZE=12";
    for (more, rank, world_size) in [
        ("LOCAL_RANK=2", 6, 12),
        ("RANK=7", 7, 12),
        ("RANK=5 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", 5, 12),
        ("PET_NPROC_PER_NODE=auto WORLD_SIZE=3", 1, 3),
    ] {
        let it = resolve(&format!("{pod} {more}")).unwrap();
        assert_eq!((it.rank, it.world_size), (rank, world_size), "{more}");
    }
    for more in ["", "LOCAL_RANK=4"] {
        assert_says(&resolve(&format!("{pod} {more}")), &["4 ranks in this pod", "burnring run"]);
    }
    assert_says(&resolve("PET_NNODES=2:4"), &["PET_NNODES is 2:4", "torchrun"]);
    assert_eq!(resolve("PET_NNODES=1:1").unwrap().world_size, 1);
}

#[test]
fn a_job_that_the_program_places_itself_may_leave_the_launcher_s_host() {
    let launched = with_variables("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2");
    let placed = launched.rank(1).world_size(2).master_addr("203.0.113.1");
    assert_says(&join(placed), &["rank 0 is at 203.0.113.1", "needs a token"]);
}

#[test]
fn debug_never_shows_the_token() {
    let settings = with_variables("BURNRING_TOKEN=hunter2").token("hunter2");
    let shown = format!("{settings:?} {:?}", Resolved::new(&settings).unwrap());
    assert!(shown.contains("token") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_token_file_is_read_as_editors_write_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        read_token_file(&file)
    };
    assert_says(&read(b" \n"), &["empty"]);
    assert_says(&read(&[b'a'; 4097]), &["longer than 4096"]);
    assert_says(&read(b"\xff\xfea\0"), &["UTF-8"]);
    assert_eq!(read("\u{feff}sécret\r\n".as_bytes()).unwrap(), "sécret");

    let settings = job_of(2);
    let ranks =
        [settings.clone().rank(0).token_file(file.path()), settings.rank(1).token("sécret")];
    assert!(in_parallel(ranks, join).iter().all(Result::is_ok));
}
