//! The command that node 0 prints for the other hosts.

use std::ffi::OsStr;

use super::job::Job;
use super::options::variable;

impl Job {
    /// On node 0 of several, how the other hosts join.
    pub(super) fn invitation(&self) -> Option<String> {
        let options = &self.options;
        if options.nnodes() == 1 || self.meeting.node != 0 {
            return None;
        }
        let mut line = format!(
            "burnring run -n {} --nnodes {} --node-rank 1 --master-addr {} --master-port {}",
            options.ranks_per_host(),
            options.nnodes(),
            quote(&self.meeting.host),
            self.meeting.port
        );
        // A subnet means the same on every host, and an interface's name does not.
        let ifname = options.ifname.clone().or_else(|| variable("BURNRING_IFNAME"));
        if let Some(subnet) = ifname.filter(|name| name.contains('/')) {
            line += &format!(" --ifname {}", quote(subnet));
        }
        if let Some(ports) = &self.settings.port_range {
            line += &format!(" --port-range {}-{}", ports.start(), ports.end());
        }
        if let Some(id) = options.torchrun.rdzv_id.clone().or_else(|| variable("BURNRING_JOB_ID")) {
            line += &format!(" --rdzv-id {}", quote(id));
        }
        if let Some(least) = self.min_ranks() {
            line += &format!(" --min-ranks {least} --max-restarts {}", self.max_restarts());
        }
        if let Some(folder) = self.log_dir() {
            line += &format!(" --log-dir {}", quote(folder));
        }
        let first = match &options.token_file {
            Some(file) => {
                line += &format!(" --token-file {}", quote(file));
                format!("copy {} there", quote(file))
            }
            None => {
                let names = ["BURNRING_TOKEN", "BURNRING_TOKEN_FILE"];
                let name = names.into_iter().find(|name| variable(name).is_some());
                format!("set {} as it is here", name.unwrap_or("BURNRING_INSECURE"))
            }
        };
        let program: Vec<String> = options.command.iter().map(quote).collect();
        let hosts = match options.nnodes() {
            2 => "the other host".to_owned(),
            hosts => format!("each other host, with --node-rank 1 to {}", hosts - 1),
        };
        Some(format!("to join from {hosts}, {first} and run:\n  {line} -- {}", program.join(" ")))
    }
}

fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let quoted = shlex::try_quote(&word).expect("an argument cannot hold a NUL byte");
    quoted.into_owned()
}
