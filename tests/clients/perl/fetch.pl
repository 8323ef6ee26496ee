use strict;
use warnings;
use LWP::UserAgent;

my $agent = LWP::UserAgent->new;
print $agent->get($_)->content for @ARGV;
