groups:
  - name: crawlgate
    rules:
      - alert: CrawlgateDown
        expr: up{job="crawlgate"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: "The gate is down, or admin.token or admin.hosts turns Prometheus away."

      - alert: CrawlgateMissing
        expr: absent(up{job="crawlgate"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus knows of no gate"
          description: "No target has the job name crawlgate, so no other alert can fire."

      - alert: CrawlgateNotReady
        expr: crawlgate_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot take requests"
          description: "Its /readyz says why."

      - alert: CrawlgateJournalUnwritable
        expr: crawlgate_journal_writable == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write its journal"
          description: "Look at the disk. Once the backlog is full, requests are refused."

      - alert: CrawlgateRecordsLost
        expr: increase(crawlgate_journal_unrecorded_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} left refusals out of its journal"
          description: "Its backlog overflowed, so reports for this time are incomplete."

      - alert: CrawlgateSettingsRejected
        expr: crawlgate_settings_loaded == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs on old settings"
          description: "A restart would fail. `crawlgate config --check` shows the mistake."

      - alert: CrawlgateClusterDown
        expr: crawlgate_cluster_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis"
          description: "Look at the server, and at cluster.url."

      - alert: CrawlgateCaMismatch
        expr: crawlgate_cluster_ca_mismatch == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has another CA than its fleet"
          description: "Clients will fail on https at some gates. Give all the same tls.ca_cert and tls.ca_key."

      - alert: CrawlgateOverloaded
        expr: sum by (job, instance) (rate(crawlgate_requests_total{reason="overloaded"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is turning requests away"
          description: "Lower the crawlers' concurrency, or add a gate."

      - alert: CrawlgateSitesFailing
        expr: |
          sum by (job, instance) (rate(crawlgate_requests_total{reason=~"upstream_failed|upstream_timeout|robots_unreachable"}[5m]))
          / sum by (job, instance) (rate(crawlgate_requests_total[5m])) > 0.25
          and sum by (job, instance) (rate(crawlgate_requests_total[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Over a quarter of requests at {{ $labels.instance }} cannot reach their site"
          description: "Look at the gate's DNS, network and upstream proxies."

      - alert: CrawlgateCrawlerRefused
        expr: |
          sum by (job, crawler) (rate(crawlgate_requests_total{decision=~"deny|would_deny"}[5m]))
          / sum by (job, crawler) (rate(crawlgate_requests_total[5m])) > 0.5
          and sum by (job, crawler) (rate(crawlgate_requests_total[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Most requests of the crawler {{ $labels.crawler }} are against policy"
          description: "`crawlgate log --denied` lists them."

      - alert: CrawlgateSiteBlocking
        expr: increase(crawlgate_pauses_total{cause=~"challenge|payment_required|failures|too_many_requests"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A site has refused the crawl at {{ $labels.instance }}: {{ $labels.cause }}"
          description: "`crawlgate report --since 1h` names the site, the URL and the crawler."
