use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use burnring_core::plan::Algorithm;
use burnring_core::{CommResult, Rank, WorldSize};
use burnring_tcp::{Address, Encryption, Key, interface_address, is_local};

use super::{Settings, parse, read_token_file, trace_dir};
use crate::Notes;
use crate::environment::Environment;
use crate::errors::invalid;
use crate::launcher::Launch;

/// The most ranks that a job can have.
pub const MAX_WORLD_SIZE: usize = 1024;

/// [`Settings`], completed from the environment and checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resolved {
    /// This process's number.
    pub rank: Rank,
    /// The number of processes.
    pub world_size: WorldSize,
    /// This process's number on its host, if it was given.
    pub local_rank: Option<usize>,
    /// The backend's name, in lower case.
    pub backend: String,
    /// Whether that is `native` only by default, so that cards may have a backend of their own.
    pub backend_is_auto: bool,
    /// The transport's name, in lower case.
    pub transport: String,
    /// The algorithm that overrides the cost model.
    pub algorithm: Option<Algorithm>,
    /// How long to wait for the other ranks to start.
    pub connect_timeout: Duration,
    /// How long a call may wait for a living rank.
    pub timeout: Duration,
    /// How long a rank may be silent before it counts as lost.
    pub heartbeat_timeout: Duration,
    /// Where the flight recorder's dumps go, if anywhere.
    pub trace_dir: Option<PathBuf>,
    /// The innermost launcher that started this process.
    pub launcher: Option<&'static str>,
    /// Whether all ranks are on this host, if the launcher says.
    pub(crate) one_host: Option<bool>,
    pub(crate) job_id: Option<String>,
    /// What tells this launch from others: the job's id and the launcher's, as far as there are any.
    pub(crate) launch_id: Option<String>,
    pub(crate) master_host: Option<String>,
    /// `None` if there is none, or if the launcher itself listens there.
    pub(crate) master_port: Option<u16>,
    pub(crate) key: Key,
    pub(crate) encryption: Encryption,
    /// Whether there is a token, or leave to do without.
    pub may_span_hosts: bool,
    /// This host's address on the interface that was asked for.
    pub interface: Option<IpAddr>,
    pub(crate) advertised_host: Option<String>,
    /// The ports that may be listened on.
    pub port_range: Option<RangeInclusive<u16>>,
    /// The fewest ranks that the job goes on with, if it is elastic.
    pub min_ranks: Option<usize>,
    /// Whether this process is to join a running job. If so, `rank` and `world_size` mean nothing.
    pub join_running: bool,
    /// The file that a newcomer creates to tell its launcher that it was admitted.
    pub join_receipt: Option<PathBuf>,
    /// The file in which a launcher's ranks leave the job's hosts for their replacements.
    pub(crate) hosts_file: Option<PathBuf>,
    /// Where to tell `burnring run` what it cannot see.
    pub(crate) notes: Option<Notes>,
    pub(crate) cancel: Option<tokio::sync::watch::Receiver<()>>,
}

impl Resolved {
    /// Completes and checks `settings`. With no launcher, the process is rank 0 of 1.
    pub fn new(settings: &Settings) -> CommResult<Self> {
        let env = &settings.environment;
        if matches!(env, Environment::Process) {
            super::check_variable_names()?;
        }
        let join_running =
            setting(env, "BURNRING_JOIN", &settings.join_running, parse::flag)? == Some(true);
        let mut launch = Launch::detect(env, settings.rank.is_some() || join_running)?;
        let launcher = launch.launcher;
        let (rank, world_size) = match place(settings, &launch) {
            Err(_) if join_running => (0, 1),
            place => place?,
        };
        if launch.world_size != Some(world_size) {
            // The program forms a job of its own, which the launcher knows nothing about.
            launch = Launch { agent_port: launch.agent_port, ..Launch::default() };
        } else if settings.rank.is_some() && settings.master_addr.is_some() {
            // So may this be, though of the same size, and its ranks may be on other hosts.
            launch.one_host.take_if(|one_host| *one_host);
        }

        let given_master = setting(env, "MASTER_ADDR", &settings.master_addr, Address::split)?;
        let (master_host, port_in_address) = given_master.unzip();
        let given_port = settings.master_port.or(port_in_address.flatten());
        let mut master_port = setting(env, "MASTER_PORT", &given_port, parse::port)?;
        master_port = master_port.or(launch.master_port);
        let mut launch_id = launch.id.filter(|_| settings.rank.is_none() || master_port.is_none());
        if let Some(port) = master_port.take_if(|port| Some(*port) == launch.agent_port) {
            launch_id = Some(format!("torchrun at {port}"));
        }

        let min_ranks = setting(env, "BURNRING_MIN_RANKS", &settings.min_ranks, parse::count)?;
        if let Some(least) = min_ranks.filter(|least| *least > world_size && !join_running) {
            return Err(invalid(format!(
                "BURNRING_MIN_RANKS is {least}, but the job starts with a world of {world_size}"
            )));
        }
        if (join_running || launcher.is_none())
            && settings.local_rank.or(launch.local_rank).is_none()
        {
            launch.local_rank = match env.get("LOCAL_RANK").as_deref() {
                // PyTorch's scripts say this for a process that is not distributed.
                Some("-1") => None,
                _ => env.number("LOCAL_RANK")?,
            };
        }

        let token = token(settings)?;
        let insecure = setting(env, "BURNRING_INSECURE", &settings.insecure, parse::flag)?;
        let text = |name, given| setting(env, name, given, |text| Ok(text.to_owned()));
        let job_id = text("BURNRING_JOB_ID", &settings.job_id)?;
        let name = |variable, given, default: &str| {
            text(variable, given).map(|name| name.as_deref().unwrap_or(default).to_lowercase())
        };
        let backend = name("BURNRING_BACKEND", &settings.backend, "auto")?;
        let seconds = |name, given, default| seconds(env, name, given, default);
        let interface = text("BURNRING_IFNAME", &settings.ifname)?;
        let ports = settings.port_range.as_ref().map(|it| format!("{}-{}", it.start(), it.end()));
        let advertised = &settings.advertise_addr;
        Ok(Self {
            rank,
            world_size,
            local_rank: settings.local_rank.or(launch.local_rank),
            backend_is_auto: backend == "auto",
            backend: if backend == "auto" { "native".to_owned() } else { backend },
            transport: name("BURNRING_TRANSPORT", &settings.transport, "auto")?,
            algorithm: setting(env, "BURNRING_ALGORITHM", &settings.algorithm, parse::algorithm)?
                .flatten(),
            connect_timeout: seconds("BURNRING_CONNECT_TIMEOUT", settings.connect_timeout, 300)?,
            timeout: timeout(settings)?,
            heartbeat_timeout: seconds(
                "BURNRING_HEARTBEAT_TIMEOUT",
                settings.heartbeat_timeout,
                30,
            )?,
            trace_dir: trace_dir(settings),
            launcher,
            one_host: launch.one_host,
            job_id: job_id.clone(),
            launch_id: job_id.into_iter().chain(launch_id).reduce(|id, more| id + " " + &more),
            master_host: master_host.or(launch.master_host),
            master_port,
            key: Key::new(token.as_deref().unwrap_or_default()),
            encryption: setting(
                env,
                "BURNRING_ENCRYPTION",
                &settings.encryption,
                parse::encryption,
            )?
            .unwrap_or_default(),
            may_span_hosts: token.is_some() || insecure == Some(true),
            interface: interface.as_deref().map(interface_address).transpose()?,
            advertised_host: setting(env, "BURNRING_ADVERTISE_ADDR", advertised, parse::host)?,
            port_range: setting(env, "BURNRING_PORT_RANGE", &ports, parse::port_range)?,
            min_ranks,
            join_running,
            cancel: None,
            notes: Notes::named_in(env),
            hosts_file: env.get("BURNRING_HOSTS_FILE").map(PathBuf::from),
            join_receipt: env.get("BURNRING_JOIN_RECEIPT").map(PathBuf::from),
        })
    }

    /// The advertised address, if this host can listen on it.
    pub(crate) fn advertised_own_ip(&self) -> Option<IpAddr> {
        self.advertised_host.as_ref()?.parse().ok().filter(|ip| is_local(*ip))
    }
}

/// [`Resolved::timeout`] alone, for what belongs to no job and so must not judge a job's settings.
pub fn timeout(settings: &Settings) -> CommResult<Duration> {
    seconds(&settings.environment, "BURNRING_TIMEOUT", settings.timeout, 1800)
}

fn seconds(
    env: &Environment,
    name: &str,
    given: Option<Duration>,
    default: u64,
) -> CommResult<Duration> {
    let parsed = setting(env, name, &given.map(|it| it.as_secs_f64()), parse::seconds)?;
    Ok(parsed.unwrap_or(Duration::from_secs(default)))
}

/// Reads the option if it was `given`, and else its variable. Both pass the same check.
fn setting<T>(
    env: &Environment,
    name: &str,
    given: &Option<impl ToString>,
    parse: impl FnOnce(&str) -> Result<T, &'static str>,
) -> CommResult<Option<T>> {
    let Some(given) = given.as_ref().map(ToString::to_string) else { return env.read(name, parse) };
    parse(given.trim())
        .map(Some)
        .map_err(|why| invalid(format!("cannot use {given:?}, given in place of {name}: {why}")))
}

fn place(settings: &Settings, launch: &Launch) -> CommResult<(Rank, WorldSize)> {
    let (rank_name, size_name) = launch.variables.unwrap_or(("RANK", "WORLD_SIZE"));
    let world_size = match settings.world_size.or(launch.world_size) {
        None if launch.launcher.is_none() => settings.environment.number(size_name)?,
        known => known,
    };
    let (rank, world_size) = match (settings.rank.or(launch.rank), world_size) {
        (Some(rank), Some(world_size)) => (rank, world_size),
        (None, None | Some(1)) => (0, 1),
        (None, Some(size)) => {
            return Err(invalid(format!("the world size is {size}, but {rank_name} is not set")));
        }
        (Some(rank), None) => {
            return Err(invalid(format!("the rank is {rank}, but {size_name} is not set")));
        }
    };
    if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
        return Err(invalid(format!(
            "the world size ({size_name}) is {world_size}, but must be from 1 to {MAX_WORLD_SIZE}"
        )));
    }
    if rank >= world_size {
        return Err(invalid(format!(
            "rank {rank} is outside a world of {world_size}: {rank_name} must be less than {size_name}"
        )));
    }
    Ok((rank, world_size))
}

fn token(settings: &Settings) -> CommResult<Option<String>> {
    let env = &settings.environment;
    match (&settings.token, &settings.token_file) {
        (Some(token), _) if token.0.trim().is_empty() => Err(invalid("the token is empty")),
        (Some(token), _) => Ok(Some(token.0.trim().to_owned())),
        (None, Some(path)) => read_token_file(path).map(Some),
        (None, None) => match (env.get("BURNRING_TOKEN"), env.get("BURNRING_TOKEN_FILE")) {
            (None, Some(path)) => {
                read_token_file(path).map(Some).map_err(|it| it.context("BURNRING_TOKEN_FILE"))
            }
            (token, _) => Ok(token),
        },
    }
}
